"""The paper's forward process, whose rate matrix is (11ᵀ - K·I)/K. Everything here takes O(K).

The paper builds the K x K matrix q·(1/q)ᵀ from the scores, but that has rank one. The steps
overwrite q, because at this cost allocating is as slow as the arithmetic.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor


@dataclass
class EulerStep:
    """The paper's step (eq. 4, 8). It can overshoot, so its result is to be clamped."""

    total_noise: float
    size: float

    def __call__(self, p: Tensor, q: Tensor) -> Tensor:
        ratio, rate = torch.div(p, q), self.size / p.shape[-1]
        inflow = ratio.sum(-1, keepdim=True)
        return torch.add(p, ratio, alpha=-rate, out=ratio).addcmul_(q, inflow, value=rate)


@dataclass
class ExactStep:
    """Bayes' rule from time t back to s, after SEDD's analytic sampler (Lou et al., 2024).

    With true scores it is exact at any step size. Learned ones can imply a clean distribution
    with negative entries, so each is raised to `floor` / K.
    """

    total_noise: float
    signal_t: float
    signal_s: float
    floor: float

    def __call__(self, p: Tensor, q: Tensor) -> Tensor:
        classes, kept = p.shape[-1], self.signal_t / self.signal_s
        clean = q.sub_((1 - self.signal_t) / classes)
        clean.clamp_min_(self.floor * self.signal_t / classes)
        q_s = clean.mul_(self.signal_s / clean.sum(-1, keepdim=True))
        q_s += (1 - self.signal_s) / classes
        q_t = q_s.mul(kept).add_((1 - kept) / classes)
        ratio = torch.div(p, q_t, out=q_t)
        spread = (1 - kept) / classes * ratio.sum(-1, keepdim=True)
        return q_s.mul_(torch.add(spread, ratio, alpha=kept, out=ratio))


class Uniform:
    def marginal(self, p0: Tensor, total_noise: Tensor) -> Tensor:
        """The eigenvalues are 0 and -1, so the exponential blends `p0` with the uniform one."""
        noise = total_noise.unsqueeze(-1)
        return torch.exp(-noise) * p0 - torch.expm1(-noise) / p0.shape[-1]

    def inflow(self, values: Tensor, label: Tensor) -> Tensor:
        return values.mean(-1)

    def euler_steps(self, total_noise: Tensor, sizes: Tensor) -> list[EulerStep]:
        return list(map(EulerStep, total_noise.tolist(), sizes.tolist()))

    def exact_steps(self, total_noise: Tensor, floor: float) -> list[ExactStep]:
        grid = pairwise(zip(total_noise.tolist(), torch.exp(-total_noise).tolist(), strict=True))
        return [ExactStep(noise, now, then, floor) for (noise, now), (_, then) in grid]


UNIFORM = Uniform()
