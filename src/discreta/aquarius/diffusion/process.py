"""The diffusion process, which training and sampling share: noising, targets, and back to x0."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from discreta.errors import DiscretaError

TRAIN_STEPS = 1000
USUAL_BETAS = (1e-4, 0.02)
PREDICTIONS = {"x0": "sample", "v": "v_prediction", "epsilon": "epsilon"}
SCHEDULES = {"cosine": "squaredcos_cap_v2", "linear": "linear", "scaled_linear": "scaled_linear"}
"""Our names, with diffusers' for the same."""


class Level(NamedTuple):
    """A level of noise, at which x = alpha · x0 + sigma · ε."""

    alpha: float
    sigma: float

    @property
    def log_ratio(self) -> float:
        """λ = log(alpha / sigma), which the multistep solvers take as their time."""
        return math.log(self.alpha / self.sigma) if self.sigma else math.inf


CLEAN = Level(1.0, 0.0)


@cache
def _alpha_bars(schedule: str, ends: tuple[float, float], device: torch.device | None) -> Tensor:
    if schedule == "cosine":  # Nichol and Dhariwal, 2021
        t = torch.arange(TRAIN_STEPS + 1, dtype=torch.float64) / TRAIN_STEPS
        level = torch.cos((t + 0.008) / 1.008 * math.pi / 2) ** 2
        betas = (1 - level[1:] / level[:-1]).clamp_max(0.999)
    else:
        power = {"linear": 1, "scaled_linear": 2}[schedule]
        first, last = (beta ** (1 / power) for beta in ends)
        betas = torch.linspace(first, last, TRAIN_STEPS, dtype=torch.float64) ** power
    return torch.cumprod(1 - betas, 0).float().to(device)


@dataclass(frozen=True)
class Process:
    length: ClassVar[int] = TRAIN_STEPS
    schedule: str = "cosine"
    prediction: str = "x0"
    """What the network gives: the clean image "x0", the velocity "v" or the noise "epsilon"."""
    betas: tuple[float, float] = USUAL_BETAS
    """The first and the last β of the schedules "linear" and "scaled_linear"."""
    clip: bool = False
    """Whether each estimate of x0 is held to [-1, 1]."""

    def alpha_bars(self, device: torch.device | None = None) -> Tensor:
        """Return ᾱ, the share of signal power, at each timestep."""
        return _alpha_bars(self.schedule, self.betas, device)

    def draw_timesteps(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.integers(self.length, size=count)

    def level(self, timestep: int) -> Level:
        alpha_bar = float(self.alpha_bars()[timestep])
        return Level(math.sqrt(alpha_bar), math.sqrt(1 - alpha_bar))

    def timesteps(self, steps: int, trailing: bool = False) -> list[int]:
        """Return evenly spaced timesteps from 999, which is pure noise, down to 0.

        A step at 0 has almost no noise left to remove. With `trailing` they end one stride sooner.
        """
        if not 1 <= steps <= TRAIN_STEPS:
            raise DiscretaError(
                f"the number of steps must be from 1 to {TRAIN_STEPS}, and is {steps}"
            )
        last = TRAIN_STEPS / steps - 1 if trailing else 0
        spaced = torch.linspace(TRAIN_STEPS - 1, last, steps, dtype=torch.float64)
        return [int(t) for t in spaced.round()]

    def to_clean(self, x: Tensor, output: Tensor, level: Level) -> Tensor:
        """Return the x0 that the network's `output` for `x` stands for."""
        if self.prediction == "v":
            output = level.alpha * x - level.sigma * output
        elif self.prediction == "epsilon":
            output = (x - level.sigma * output) / level.alpha
        return output.clamp(-1, 1) if self.clip else output

    def noised(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's input at these timesteps, and the output that would be right."""
        alpha_bar = self.alpha_bars(clean.device)[timesteps].view(-1, 1, 1, 1)
        alpha, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        noisy = alpha * clean + sigma * noise
        if self.prediction == "v":
            return noisy, alpha * noise - sigma * clean
        return noisy, clean if self.prediction == "x0" else noise

    def loss(
        self,
        network: Callable[[Tensor, Tensor], Tensor],
        clean: Tensor,
        noise: Tensor,
        timesteps: Tensor,
        min_snr: float | None = None,
        largest_weight: float = 1,
        region: Tensor | None = None,
    ) -> Tensor:
        """Return the mean squared error [B] of the network's prediction.

        With `min_snr`, the error in x0 has the weight min(SNR, `min_snr`) (Hang et al., 2023).
        Otherwise it has the weight 1 / (1 - ᾱ), up to `largest_weight`, which favours fine detail.
        A mask `region` [B, 1, H, W] keeps the padding of an image out of the mean.
        """
        alpha_bar = self.alpha_bars(clean.device)[timesteps]
        noisy, target = self.noised(clean, noise, timesteps)
        squares = (network(noisy, timesteps).float() - target).square()
        if region is not None:
            squares = squares * region / region.float().mean((1, 2, 3), keepdim=True)
        error = squares.mean((1, 2, 3))
        if min_snr is None:
            return error * (1 / (1 - alpha_bar)).clamp_max(largest_weight)
        snr = alpha_bar / (1 - alpha_bar)
        return (
            error * snr.clamp_max(min_snr) / {"v": snr + 1, "epsilon": snr}.get(self.prediction, 1)
        )
