"""The process of DDPM (Ho et al., 2020), in which alpha² + sigma² = 1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from discreta.aquarius.diffusion.process import Level, Process

USUAL_BETAS = (1e-4, 0.02)
PREDICTIONS = {"x0": "sample", "v": "v_prediction", "epsilon": "epsilon"}
SCHEDULES = {"cosine": "squaredcos_cap_v2", "linear": "linear", "scaled_linear": "scaled_linear"}
"""Our names, with diffusers' for the same."""


@dataclass(frozen=True)
class Ddpm(Process):
    schedule: str = "cosine"
    betas: tuple[float, float] = USUAL_BETAS
    """The first and the last β of the schedules "linear" and "scaled_linear"."""

    def powers(self) -> Tensor:
        if self.schedule == "cosine":  # Nichol and Dhariwal, 2021
            t = torch.arange(self.length + 1, dtype=torch.float64) / self.length
            level = torch.cos((t + 0.008) / 1.008 * math.pi / 2) ** 2
            betas = (1 - level[1:] / level[:-1]).clamp_max(0.999)
        else:
            power = {"linear": 1, "scaled_linear": 2}[self.schedule]
            first, last = (beta ** (1 / power) for beta in self.betas)
            betas = torch.linspace(first, last, self.length, dtype=torch.float64) ** power
        alpha_bars = torch.cumprod(1 - betas, 0).float().double()  # as float32 holds them
        return torch.stack([alpha_bars, 1 - alpha_bars])

    def velocity(
        self, clean: Tensor, noise: Tensor, alpha: Tensor | float, sigma: Tensor | float
    ) -> Tensor:
        return alpha * noise - sigma * clean

    def clean_from_velocity(self, x: Tensor, velocity: Tensor, level: Level) -> Tensor:
        return level.alpha * x - level.sigma * velocity

    def scheduler(self) -> tuple[str, dict[str, object]]:
        return "DDIMScheduler", {
            "beta_start": self.betas[0],
            "beta_end": self.betas[1],
            "beta_schedule": SCHEDULES[self.schedule],
            "prediction_type": PREDICTIONS[self.prediction],
            "clip_sample": self.clip,
            "timestep_spacing": "trailing",
        }
