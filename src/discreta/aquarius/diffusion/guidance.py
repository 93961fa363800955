"""Classifier-free guidance, which pays for its second pass only at the timesteps that it covers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from discreta.aquarius.diffusion.cuda_graphs import GraphKeeper
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.diffusion.network_state import NetworkState
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.diffusion.samplers import Denoise
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.errors import DiscretaError

EVERY_TIMESTEP = (0, Process.length - 1)


def checked_interval(interval: object) -> tuple[int, int]:
    match interval:
        case [int(low), int(high)] if 0 <= low <= high < Process.length:
            return low, high
    raise DiscretaError(
        f"the guidance interval must be two whole timesteps from 0 (clean) to {EVERY_TIMESTEP[1]} "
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
    network: nn.Module,
    guidance: Guidance,
    timesteps: Sequence[int],
    first: Tensor,
    texts: tuple[Conditioning, Conditioning],
    graphs: Mapping[int, GraphKeeper] | None = None,
) -> Iterator[Denoise]:
    """Yield the function from latents like `first`, and a step, to the guided output.

    `texts` are the prompts, and their negative prompts.
    A graph's batch is fixed, so `graphs` has a keeper for one pass and another for two.
    """
    passes = [guidance.passes(timestep) for timestep in timesteps]

    def denoisers() -> dict[int, Denoiser]:
        state = NetworkState(network)
        seen = {count: Conditioning.cat(texts[:count]) for count in set(passes)}
        return {count: Denoiser(network, timesteps, text, state) for count, text in seen.items()}

    eager = denoisers()
    networks: dict[int, Denoise] = dict(eager)

    def guided(x: Tensor, step: int) -> Tensor:
        count = passes[step]
        if eager[count].is_outdated():  # by a callback, which may do so again at every step
            eager.update(denoisers())
            networks.update(eager)
        output = networks[count](torch.cat([x] * count), step)
        if count == 1:
            return output
        wanted, unwanted = output.chunk(2)
        return torch.lerp(unwanted, wanted, guidance.scale)

    with ExitStack() as loans:
        if graphs:
            for count in eager:
                loan = graphs[count].lend(eager[count], torch.cat([first] * count))
                networks[count] = loans.enter_context(loan)
        yield guided
