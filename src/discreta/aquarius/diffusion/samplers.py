"""Samplers: from noise to an image, by way of a function that estimates the clean one.

A sampler takes `denoise(x, step)`, which gives x0, the noise `x`, and the `levels` to pass
through, of which the last is clean. After each step it goes on from `after_step(x, step)`.
If it needs more noise, `draw()` gives some from the caller's generators.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from discreta.aquarius.diffusion.process import CLEAN, Level
from discreta.errors import DiscretaError

Denoise = Callable[[Tensor, int], Tensor]
AfterStep = Callable[[Tensor, int], Tensor]
Draw = Callable[[], Tensor]
DISTILLED = "distilled"
"""The solver whose steps a distilled model has learned."""


def ddim(
    denoise: Denoise, x: Tensor, levels: Sequence[Level], after_step: AfterStep, draw: Draw
) -> Tensor:
    """DDIM with η = 0 and no clamping (Song et al., 2021).

    diffusers' scheduler steps by a fixed stride, which on our timesteps lands on the wrong one.
    """
    for step, (now, following) in enumerate(pairwise(levels)):
        clean = denoise(x, step)
        noise = (x - now.alpha * clean) / now.sigma
        x = after_step(following.alpha * clean + following.sigma * noise, step)
    return x


def dpmpp_2m(
    denoise: Denoise, x: Tensor, levels: Sequence[Level], after_step: AfterStep, draw: Draw
) -> Tensor:
    """DPM-Solver++ 2M (Lu et al., 2022): DDIM, with x0 as it will be halfway through the step."""
    return ddim(_at_midpoint(denoise, levels), x, levels, after_step, draw)


def dpmpp_2m_sde(
    denoise: Denoise, x: Tensor, levels: Sequence[Level], after_step: AfterStep, draw: Draw
) -> Tensor:
    """SDE-DPM-Solver++ 2M (Lu et al., 2022), which replaces some of the noise at each step."""
    denoise = _at_midpoint(denoise, levels)
    for step, (now, following) in enumerate(pairwise(levels)):
        clean = denoise(x, step)
        kept = math.exp(now.log_ratio - following.log_ratio)
        noise = kept * (x - now.alpha * clean) / now.sigma + math.sqrt(1 - kept**2) * draw()
        x = after_step(following.alpha * clean + following.sigma * noise, step)
    return x


def _at_midpoint(denoise: Denoise, levels: Sequence[Level]) -> Denoise:
    """Return `denoise`, extrapolated in λ from its last two answers to the middle of the step.

    The first step has no earlier answer, and the last no middle, as a clean image has λ = ∞.
    """
    earlier: Tensor | None = None

    def extrapolated(x: Tensor, step: int) -> Tensor:
        nonlocal earlier
        before, clean = earlier, denoise(x, step)
        earlier = clean
        if before is None or levels[step + 1] == CLEAN:
            return clean
        past, now, following = (level.log_ratio for level in levels[step - 1 : step + 2])
        return clean + (clean - before) * ((following - now) / (now - past) / 2)

    return extrapolated


class Sampler(NamedTuple):
    run: Callable[[Denoise, Tensor, Sequence[Level], AfterStep, Draw], Tensor]
    trailing: bool = True
    """Which of `Process.timesteps`' two spacings it takes."""


SAMPLERS = {
    "ddim": Sampler(ddim, trailing=False),
    "dpmpp_2m": Sampler(dpmpp_2m),
    "dpmpp_2m_sde": Sampler(dpmpp_2m_sde),
    DISTILLED: Sampler(ddim),
}


def find_sampler(name: str) -> Sampler:
    if name not in SAMPLERS:
        raise DiscretaError(f"unknown solver '{name}'; choose {', '.join(SAMPLERS)}")
    return SAMPLERS[name]
