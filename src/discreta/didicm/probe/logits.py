"""Logits that are computed a batch at a time, since [N, K] can be too large to hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

_BATCH = 2**22  # logits
_LEAST_ROWS = 500


class Logits(Protocol):
    """A tensor [N, K], or what computes its rows on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice | Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class FoldLogits:
    """Each image's logits, from the linear head of its own fold."""

    features: Tensor
    """[N, D]"""
    fold: Tensor
    """[N]"""
    weight: Tensor
    """[F, K, D]"""
    bias: Tensor
    """[F, K]"""

    @classmethod
    def of(cls, features: Tensor, weight: Tensor, bias: Tensor) -> Self:
        """Return the logits of one head for all the images."""
        return cls(features, torch.zeros(len(features)).long(), weight[None], bias[None])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.features), self.bias.shape[1]

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        features, folds = self.features[rows], self.fold[rows]
        logits = features.new_empty(len(features), self.shape[1])
        for fold, (weight, bias) in enumerate(zip(self.weight, self.bias, strict=True)):
            logits[folds == fold] = torch.addmm(bias, features[folds == fold], weight.T)
        return logits


def batch_rows(count: int, num_classes: int) -> list[slice]:
    size = max(1, _BATCH // num_classes)
    return [slice(start, start + size) for start in range(0, count, size)]


def enough_rows(count: int, num_classes: int) -> np.ndarray:
    """Return the rows to fit a few numbers on: all, or a fixed sample that fills a batch."""
    size = max(_LEAST_ROWS, _BATCH // num_classes)
    return np.sort(np.random.default_rng(0).permutation(count)[:size])


def batches(logits: Logits) -> Iterator[Tensor]:
    return (logits[rows] for rows in batch_rows(*logits.shape))
