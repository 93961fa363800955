"""Rectified flow (Liu et al., 2023): the straight path x = (1 - sigma) · x0 + sigma · ε.

The timestep t stands for sigma = (t + 1) / 1000. On this path a DDIM step is Euler's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from discreta.aquarius.diffusion.process import Level, Process

_MEAN_LOGIT = 0.5
_LOGIT_DEVIATION = 1.2


@dataclass(frozen=True)
class Flow(Process):
    defaults: ClassVar[Mapping[str, object]] = {
        "sampling.guidance_scale": 3,
        "sampling.guidance_interval": (500, 900),
    }

    def powers(self) -> Tensor:
        sigma = torch.arange(1, self.length + 1, dtype=torch.float64) / self.length
        return torch.stack([1 - sigma, sigma]).square()

    def velocity(
        self, clean: Tensor, noise: Tensor, alpha: Tensor | float, sigma: Tensor | float
    ) -> Tensor:
        return noise - clean

    def clean_from_velocity(self, x: Tensor, velocity: Tensor, level: Level) -> Tensor:
        return x - level.sigma * velocity

    def scheduler(self) -> tuple[str, dict[str, object]]:
        return "FlowMatchEulerDiscreteScheduler", {}

    def draw_timesteps(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Logit-normal ones (Esser et al., 2024), since the middle of the path is the hardest."""
        sigma = 1 / (1 + np.exp(-generator.normal(_MEAN_LOGIT, _LOGIT_DEVIATION, count)))
        return (sigma * self.length).astype(np.int64)

    def timesteps(self, steps: int, trailing: bool = False) -> list[int]:
        """They always trail: Euler's steps are all of one length."""
        return super().timesteps(steps, trailing=True)
