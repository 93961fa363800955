"""An exponential moving average of a model's weights and batch statistics."""

import torch
from torch import Tensor, nn

from discreta.training.supplied import independent_copy


class Average:
    """`model` holds the average. With a decay of 0 it is the trained model itself."""

    def __init__(self, source: nn.Module, decay: float) -> None:
        self.decay = decay
        self.model = (
            independent_copy("the model", source).requires_grad_(False) if decay else source
        )
        self._averaged, self._current = _floats(self.model), _floats(source)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self.decay:
            # The decay starts low, so that a short run is not an average of its initial weights.
            decay = min(self.decay, (1 + step) / (10 + step))
            torch._foreach_lerp_(self._averaged, self._current, 1 - decay)


def _floats(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
