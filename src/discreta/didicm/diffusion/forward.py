"""The forward process, which noises a label, and the draws that are made from it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from discreta.didicm.diffusion.uniform import UNIFORM

MIN_TIME = 1e-3


class Step(Protocol):
    """One step of the reverse process."""

    total_noise: float
    """At which the network is asked."""

    def __call__(self, p: Tensor, q: Tensor) -> Tensor:
        """Return the next p [M, K] from the normalised scores q [M, K], which it may overwrite."""


class Process(Protocol):
    """The label follows dq/dt = rate(t)·Q·q (eq. 1). Q[i, j] is the rate from class j to i."""

    def marginal(self, p0: Tensor, total_noise: Tensor) -> Tensor:
        """Return exp(total_noise·Q)·p0, [..., K]."""

    def inflow(self, values: Tensor, label: Tensor) -> Tensor:
        """Return Σᵢ Q[label, i]·values[i], [...], for `values` [..., K] that are 0 at `label`."""

    def euler_steps(self, total_noise: Tensor, sizes: Tensor) -> Sequence[Step]:
        """Return a step at each `total_noise`. Its size is the schedule's rate times its length."""

    def exact_steps(self, total_noise: Tensor, floor: float) -> Sequence[Step]:
        """Return the steps from each `total_noise` to the next."""


def forward_marginal(p0: Tensor, total_noise: Tensor, process: Process = UNIFORM) -> Tensor:
    """Return q(c_t | y) (eq. 2) from the clean `p0` [B, K], hard or soft, and `total_noise` [B]."""
    return process.marginal(p0, total_noise)


def stratified_times(uniform: Tensor, min_time: float = MIN_TIME) -> Tensor:
    """Return times [B, D] from draws in [0, 1): for each image, one in each of D equal spans."""
    draws = uniform.shape[-1]
    spread = (torch.arange(draws, device=uniform.device) + uniform) / draws
    return min_time + (1 - min_time) * spread


def draw_labels(probs: Tensor, uniform: Tensor) -> Tensor:
    """Return labels [..., N] drawn from `probs` [..., K] by inverting draws [..., N] in [0, 1)."""
    cumulative = probs.cumsum(-1)
    labels = torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True)
    return labels.clamp_max(probs.shape[-1] - 1)
