"""Soft labels, kept as each image's few likely classes."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class SoftLabels:
    classes: Tensor
    """[N, C]"""
    weights: Tensor
    """[N, C]. A row sums to 1, or to 0 for an image that is left out."""
    num_classes: int

    @classmethod
    def hard(cls, labels: Tensor, num_classes: int) -> Self:
        return cls(labels[:, None], torch.ones(len(labels), 1), num_classes)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """Return the labels of these images in full, [B, K]."""
        weights = self.weights[rows]
        full = weights.new_zeros(len(weights), self.num_classes)
        return full.scatter_add(1, self.classes[rows], weights)

    def without(self, held: Tensor) -> Self:
        return replace(self, weights=self.weights * ~held[:, None])

    def sums(self, rows: Tensor) -> Tensor:
        """Return the sum of each class's `rows` [N, W], as [K, W]."""
        total = rows.new_zeros(self.num_classes, rows.shape[1])
        for classes, weights in zip(self.classes.T, self.weights.T, strict=True):
            total.index_add_(0, classes, rows * weights[:, None])
        return total

    @property
    def shares(self) -> Tensor:
        """Of the classes, [K]. Half an image is added to each, so that none is 0."""
        counts = self.classes.flatten().bincount(self.weights.flatten(), self.num_classes) + 0.5
        return counts / counts.sum()
