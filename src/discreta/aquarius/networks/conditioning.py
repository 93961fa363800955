"""What a denoiser is told besides the noisy image and the time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Conditioning(NamedTuple):
    """The text of a batch. That of an unconditional model is `Conditioning()`."""

    context: Tensor | None = None
    """Embeddings [B, tokens, width]."""
    mask: Tensor | None = None
    """[B, tokens], true for the real tokens. Without it, the network attends to all."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Conditioning":
        return Conditioning(*(None if part is None else function(part) for part in self))

    def repeat(self, times: int) -> "Conditioning":
        return self.map(lambda part: torch.cat([part] * times))

    @staticmethod
    def cat(batches: Sequence["Conditioning"]) -> "Conditioning":
        """Return them as one batch, padded to the longest text."""
        fields = ([part for part in own if part is not None] for own in zip(*batches, strict=True))
        return Conditioning(*(_padded(parts) if parts else None for parts in fields))


def _padded(parts: Sequence[Tensor]) -> Tensor:
    tokens = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(x, (0, 0) * (x.ndim - 2) + (0, tokens - x.shape[1])) for x in parts])
