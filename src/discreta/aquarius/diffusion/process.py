"""What training and sampling ask of a process: its times, its noise levels, and its targets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from discreta.errors import DiscretaError


class Level(NamedTuple):
    """A level of noise, at which x = alpha · x0 + sigma · ε."""

    alpha: float
    sigma: float

    @property
    def log_ratio(self) -> float:
        """λ = log(alpha / sigma), which the multistep solvers take as their time."""
        if not self.alpha:
            return -math.inf
        return math.log(self.alpha / self.sigma) if self.sigma else math.inf


CLEAN = Level(1.0, 0.0)


@dataclass(frozen=True, kw_only=True)
class Process(ABC):
    """A path from images, just before the timestep 0, to noise at the last one."""

    length: ClassVar[int] = 1000
    defaults: ClassVar[Mapping[str, object]] = {}
    """Keys of the config in which the process differs from DDPM."""
    prediction: str = "x0"
    """What the network gives: the clean image "x0", the velocity "v" or the noise "epsilon"."""
    clip: bool = False
    """Whether each estimate of x0 is held to [-1, 1]."""

    @abstractmethod
    def powers(self) -> Tensor:
        """Return alpha² and sigma² at each timestep, as [2, length] in float64."""

    @abstractmethod
    def velocity(
        self, clean: Tensor, noise: Tensor, alpha: Tensor | float, sigma: Tensor | float
    ) -> Tensor: ...

    @abstractmethod
    def clean_from_velocity(self, x: Tensor, velocity: Tensor, level: Level) -> Tensor: ...

    @abstractmethod
    def scheduler(self) -> tuple[str, dict[str, object]]:
        """Return the class and the config of the scheduler of diffusers that states it."""

    def draw_timesteps(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Return the times of a training batch."""
        return generator.integers(self.length, size=count)

    def timesteps(self, steps: int, trailing: bool = False) -> list[int]:
        """Return evenly spaced times for a sampler, from 999, which is pure noise, down to 0.

        A step at 0 has almost no noise left to remove. With `trailing` they end one stride sooner.
        """
        if not 1 <= steps <= self.length:
            raise DiscretaError(
                f"the number of steps must be from 1 to {self.length}, and is {steps}"
            )
        last = self.length / steps - 1 if trailing else 0
        spaced = torch.linspace(self.length - 1, last, steps, dtype=torch.float64)
        return [int(t) for t in spaced.round()]

    def level(self, timestep: int) -> Level:
        return Level(*map(math.sqrt, _powers(self)[:, timestep].tolist()))

    def powers_at(self, timesteps: Tensor) -> Tensor:
        """Return alpha² and sigma², as [2, B] in float32."""
        return _powers(self, timesteps.device)[:, timesteps]

    def to_clean(self, x: Tensor, output: Tensor, level: Level) -> Tensor:
        """Return the x0 that the network's `output` for `x` stands for."""
        if self.prediction == "v":
            output = self.clean_from_velocity(x, output, level)
        elif self.prediction == "epsilon":
            output = (x - level.sigma * output) / level.alpha
        return output.clamp(-1, 1) if self.clip else output

    def noised(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's input at these timesteps, and the output that would be right."""
        alpha, sigma = self.powers_at(timesteps).sqrt().view(2, -1, 1, 1, 1)
        noisy = alpha * clean + sigma * noise
        if self.prediction == "v":
            return noisy, self.velocity(clean, noise, alpha, sigma)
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
        Otherwise it has the weight 1 / sigma², up to `largest_weight`, which favours fine detail.
        A mask `region` [B, 1, H, W] keeps the padding of an image out of the mean.
        """
        signal_power, noise_power = self.powers_at(timesteps)
        noisy, target = self.noised(clean, noise, timesteps)
        squares = (network(noisy, timesteps).float() - target).square()
        if region is not None:
            squares = squares * region / region.float().mean((1, 2, 3), keepdim=True)
        error = squares.mean((1, 2, 3))
        if min_snr is None:
            return error * (1 / noise_power).clamp_max(largest_weight)
        snr = signal_power / noise_power
        own_weight = {"v": 1 / noise_power, "epsilon": snr}.get(self.prediction, 1)
        return error * snr.clamp_max(min_snr) / own_weight


@cache
def _powers(process: Process, device: torch.device | None = None) -> Tensor:
    return process.powers() if device is None else process.powers().float().to(device)
