"""An exponential moving average of a model's weights and batch statistics."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from discreta.training.shards import local


class Average:
    """`model` holds the average. With a decay of 0 it is the trained model itself."""

    def __init__(self, source: nn.Module, twin: Callable[[], nn.Module], decay: float) -> None:
        self.decay = decay
        self.model = twin().requires_grad_(False) if decay else source
        self._averaged = _floats(self.model)
        self._current = _floats(source)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self.decay:
            # The decay starts low, so that a short run is not an average of its initial weights.
            decay = min(self.decay, (1 + step) / (10 + step))
            averaged = [*map(local, self._averaged)]
            torch._foreach_lerp_(averaged, [*map(local, self._current)], 1 - decay)


def _floats(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
