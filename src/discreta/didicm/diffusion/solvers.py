"""One step of the reverse process, and the times at which the steps are taken.

A step maps p [M, K], a distribution over the label, to the next one. It is given q [M, K], the
network's normalised scores. The paper builds the K x K matrix q·(1/q)ᵀ from them; that has
rank one, so its product with p takes O(K). A step may overwrite q, because at that cost
allocating is as slow as the arithmetic.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from discreta.didicm.diffusion.schedule import Schedule
from discreta.errors import DiscretaError

EULER_END = 1e-5  # the authors' last time


@dataclass(frozen=True)
class EulerStep:
    """The paper's step (eq. 4, 8). It can overshoot, so its result is to be clamped."""

    total_noise: float
    end: float
    size: float  # the rate times the length of the step

    def __call__(self, p: Tensor, q: Tensor) -> Tensor:
        ratio, rate = torch.div(p, q), self.size / p.shape[-1]
        inflow = ratio.sum(-1, keepdim=True)
        return torch.add(p, ratio, alpha=-rate, out=ratio).addcmul_(q, inflow, value=rate)


@dataclass(frozen=True)
class ExactStep:
    """Bayes' rule from time t back to s, after SEDD's analytic sampler (Lou et al., 2024).

    With true scores it is exact at any step size. Learned ones can imply a clean distribution
    with negative entries, so each is raised to `floor` / K.
    """

    total_noise: float
    end: float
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


Step = EulerStep | ExactStep


def plan_steps(
    solver: str, steps: int, schedule: Schedule, start: float, spacing: float, floor: float
) -> list[Step]:
    """Return the steps from time `start` to the clean label.

    Euler keeps the authors' grid. The exact step's times are start·(1 - i/steps)^spacing.
    """
    if steps < 1 or not 0 < start <= 1 or spacing <= 0 or floor <= 0:
        raise DiscretaError("steps, spacing and floor must be positive, and start in (0, 1]")
    if solver == "euler":
        times = torch.linspace(start, EULER_END, steps, dtype=torch.float64)
        length = (start - EULER_END) / steps
        noises, rates = schedule.total_noise(times).tolist(), schedule.rate(times).tolist()
        return [
            EulerStep(noises[i], start - (i + 1) * length, rates[i] * length) for i in range(steps)
        ]
    if solver != "exact":
        raise DiscretaError(f"unknown solver '{solver}'; choose exact or euler")
    times = start * torch.linspace(1, 0, steps + 1, dtype=torch.float64) ** spacing
    noise = schedule.total_noise(times)
    noise[-1] = 0  # the geometric schedule alone has some left at t = 0
    grid = zip(noise.tolist(), times.tolist(), torch.exp(-noise).tolist(), strict=True)
    return [ExactStep(t[0], s[1], t[2], s[2], floor) for t, s in pairwise(grid)]
