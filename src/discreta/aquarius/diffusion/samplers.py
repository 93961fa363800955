"""Samplers: from noise to an image, by way of a function that estimates the clean one.

A sampler takes `denoise(x, step)`, which gives x0, the noise `x`, and the `levels` to pass
through, of which the last is clean. After each step it goes on from `after_step(x, step)`.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor

from discreta.aquarius.diffusion.process import Level
from discreta.errors import DiscretaError

Denoise = Callable[[Tensor, int], Tensor]
AfterStep = Callable[[Tensor, int], Tensor]
Sampler = Callable[[Denoise, Tensor, Sequence[Level], AfterStep], Tensor]


def ddim(denoise: Denoise, x: Tensor, levels: Sequence[Level], after_step: AfterStep) -> Tensor:
    """DDIM with η = 0 and no clamping (Song et al., 2021).

    diffusers' scheduler steps by a fixed stride, which on our timesteps lands on the wrong one.
    """
    for step, (now, following) in enumerate(pairwise(levels)):
        clean = denoise(x, step)
        noise = (x - now.signal * clean) / now.spread
        x = after_step(following.signal * clean + following.spread * noise, step)
    return x


SAMPLERS: dict[str, Sampler] = {"ddim": ddim}


def find_sampler(name: str) -> Sampler:
    if name not in SAMPLERS:
        raise DiscretaError(f"unknown solver '{name}'; choose {', '.join(SAMPLERS)}")
    return SAMPLERS[name]
