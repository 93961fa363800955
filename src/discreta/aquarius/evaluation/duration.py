"""How long large pictures will take, told before their first step, which may take an hour."""

import time
from typing import Any

import torch

from discreta.aquarius.pipeline.prompts import EncodedPrompts
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline

_FIRST_SIDE = 16  # in latent positions
_LONG_ENOUGH_SECONDS = 0.5


def seconds_a_step(
    pipeline: AquariusPipeline, prompt: EncodedPrompts, pixels: int, **options: Any
) -> float | None:
    """Estimate one denoising step of one picture, or return None if it is too small to matter.

    It times squares of doubling side. Convolutions cost in proportion to the area, and attention
    to its square, so the last two times give both shares.
    """
    side = _FIRST_SIDE * pipeline.codec.factor
    times: list[float] = []
    if pixels < (8 * side) ** 2:
        return None
    options |= {"num_inference_steps": 1, "output_type": "latent", "generator": torch.Generator()}
    while 4 * side**2 <= pixels and (len(times) < 2 or times[-1] < _LONG_ENOUGH_SECONDS):
        start = time.perf_counter()
        pipeline(prompt, side, side, **options).images.cpu()  # the copy waits for a GPU
        times.append(time.perf_counter() - start)
        side *= 2
    attention = min(times[-1], max(0, 4 * (times[-1] - 4 * times[-2]) / 3))
    growth = pixels / (side / 2) ** 2
    return (times[-1] - attention) * growth + attention * growth**2
