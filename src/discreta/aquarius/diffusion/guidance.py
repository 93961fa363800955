"""Classifier-free guidance, which pays for its second pass only at the timesteps that it covers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.diffusion.cuda_graphs import GraphKeeper
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.diffusion.process import TRAIN_STEPS
from discreta.aquarius.diffusion.samplers import Denoise
from discreta.errors import DiscretaError

EVERY_TIMESTEP = (0, TRAIN_STEPS - 1)


def checked_interval(interval: Any) -> tuple[int, int]:
    match interval:
        case [int(low), int(high)] if 0 <= low <= high < TRAIN_STEPS:
            return low, high
    raise DiscretaError(
        f"the guidance interval must be two whole timesteps from 0 (clean) to {TRAIN_STEPS - 1} "
        f"(noise), the lower first, and is {interval}"
    )


@dataclass(frozen=True)
class Guidance:
    scale: float
    interval: tuple[int, int] = EVERY_TIMESTEP
    """The lowest and the highest timestep that is guided (Kynkäänniemi et al., 2024)."""

    def passes(self, timestep: int) -> int:
        """Return how many times the network sees each image at this timestep."""
        low, high = self.interval
        return 2 if self.scale != 1 and low <= timestep <= high else 1


@contextmanager
def guided_network(
    unet: Any,
    guidance: Guidance,
    timesteps: Sequence[int],
    first: Tensor,
    context: Tensor,
    mask: Tensor | None,
    graphs: Mapping[int, GraphKeeper] | None = None,
) -> Iterator[Denoise]:
    """Yield the function from latents like `first`, and a step, to the UNet's guided output.

    `context` [2, B, tokens, width] and `mask` hold the prompts, then their negative prompts.
    A graph's batch is fixed, so `graphs` has a keeper for one pass and another for two.
    """
    passes = [guidance.passes(timestep) for timestep in timesteps]
    networks: dict[int, Denoise] = {}

    def guided(x: Tensor, step: int) -> Tensor:
        output = networks[passes[step]](torch.cat([x] * passes[step]), step)
        if passes[step] == 1:
            return output
        wanted, unwanted = output.chunk(2)
        return torch.lerp(unwanted, wanted, guidance.scale)

    with ExitStack() as loans:
        for count in set(passes):
            shown = None if mask is None else mask[:count].flatten(0, 1)
            networks[count] = eager = Denoiser(
                unet, timesteps, context[:count].flatten(0, 1), shown
            )
            if graphs:
                loan = graphs[count].lend(eager, torch.cat([first] * count))
                networks[count] = loans.enter_context(loan)
        yield guided
