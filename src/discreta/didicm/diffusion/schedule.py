"""Noise schedules: the total noise at time t in [0, 1], and its rate."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Schedule(Protocol):
    """A label keeps the share exp(-total_noise(t)) of its signal at time t."""

    def total_noise(self, t: Tensor) -> Tensor: ...

    def rate(self, t: Tensor) -> Tensor:
        """Return the derivative of `total_noise`."""


@dataclass(frozen=True)
class LogLinearSchedule:
    """The signal falls linearly from 1 to `eps`. The paper's results use this one."""

    eps: float = 1e-3

    def total_noise(self, t: Tensor) -> Tensor:
        return -torch.log1p(-(1 - self.eps) * t)

    def rate(self, t: Tensor) -> Tensor:
        return (1 - self.eps) / (1 - (1 - self.eps) * t)


@dataclass(frozen=True)
class GeometricSchedule:
    """The total noise grows geometrically from `sigma_min` to `sigma_max`.

    The authors' `sigma_max` of 1 leaves 37% of the signal at t = 1, although the
    samplers start from the uniform distribution there. 7 leaves 0.1%.
    """

    sigma_min: float = 1e-3
    sigma_max: float = 7.0

    def total_noise(self, t: Tensor) -> Tensor:
        return self.sigma_min * torch.exp(t * math.log(self.sigma_max / self.sigma_min))

    def rate(self, t: Tensor) -> Tensor:
        return self.total_noise(t) * math.log(self.sigma_max / self.sigma_min)


@dataclass(frozen=True)
class ExponentialSchedule:
    """The total noise is a(b^t - 1); its rate decreases when b < 1 and a < 0.

    The paper's text gives this formula under the name "log-linear". The authors'
    code gives that name to `LogLinearSchedule`, and does not have this one.
    """

    a: float = -14.0
    b: float = 0.5

    def total_noise(self, t: Tensor) -> Tensor:
        return self.a * torch.expm1(t * math.log(self.b))

    def rate(self, t: Tensor) -> Tensor:
        return self.a * math.log(self.b) * torch.exp(t * math.log(self.b))


SCHEDULES: dict[str, Schedule] = {
    "log_linear": LogLinearSchedule(),
    "geometric": GeometricSchedule(),
    "exponential": ExponentialSchedule(),
}
