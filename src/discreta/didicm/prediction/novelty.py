"""How unlike the training images an image is, by a Gaussian process on their features.

A new kind of picture lies far from them all, where the process is unsure. A new class of the same
kind lies among them, but belongs to none, so that the classes' predicted means are all small.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FALSE_ALARMS = 0.05
MOST_REFERENCES = 3000
NOISE = 0.1
"""The variance of a reference's label, beside the process's own of 1."""
NEIGHBOURS = 3
# Taking off the whole mean finds a new class best, and leaving it finds a new kind of picture best.
_CENTRING = 0.5
_LEAST_VARIANCE = 0.1  # of the mean variance, for a feature that training images leave constant
_LEAST_DISTANCE = 1e-3  # below it, rounding would decide the kernel
_LEAST_DEVIATION = 0.01
_BATCH = 1024


@dataclass(frozen=True)
class NoveltyDetector:
    references: Tensor
    """Features of training images, of length 1, in fp16."""
    threshold: float
    """The novelty that 5% of familiar images exceed."""
    labels: Tensor | None = None
    """Of the references. An earlier release stored none, and goes by the nearest neighbours."""
    moments: Tensor | None = None
    """The mean and the deviation of each of the two signs among familiar images, [2, 2]."""

    @classmethod
    def fit(
        cls, trained: Tensor, labels: np.ndarray, unseen: Tensor, weights: np.ndarray | None = None
    ) -> Self:
        """`unseen` are features of images that the trunk has not been trained on.

        If it has been trained on none, they may be `trained` itself: each then leaves itself out.
        """
        classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1]).int()
        unset = cls(F.normalize(trained.cpu()).half(), np.inf, classes)
        process = unset._process
        signs = process.left_out() if unseen is trained else process.signs(unset._placed(unseen))
        deviation, mean = torch.std_mean(signs, 0, correction=0)
        moments = torch.stack([mean, deviation.clamp_min(_LEAST_DEVIATION)])
        usual = _summed(signs, moments)
        threshold = np.quantile(usual, 1 - FALSE_ALARMS, method="inverted_cdf", weights=weights)
        return replace(unset, threshold=float(threshold), moments=moments)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What a model file keeps beside the threshold, by the name of its field."""
        fields = {"references": self.references, "labels": self.labels, "moments": self.moments}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def novelty(self, features: Tensor) -> np.ndarray:
        """Return a number for each row of `features`, which is higher the less familiar it is."""
        points = self._placed(features)
        if self.moments is not None:
            return _summed(self._process.signs(points), self.moments)
        count = min(NEIGHBOURS, len(self._known))
        nearest = [(part @ self._known.T).topk(count).values for part in points.split(_BATCH)]
        return (1 - torch.cat(nearest).mean(1)).numpy()

    def _placed(self, features: Tensor) -> Tensor:
        origin, scale = self._space
        return F.normalize((F.normalize(features.cpu()) - origin) * scale)

    @cached_property
    def _space(self) -> tuple[Tensor, Tensor]:
        """The origin and the scale that even out the features."""
        variance, mean = torch.var_mean(self.references.float(), 0, correction=0)
        return _CENTRING * mean, (variance + _LEAST_VARIANCE * variance.mean() + 1e-12).rsqrt()

    @cached_property
    def _known(self) -> Tensor:
        origin, scale = self._space
        return F.normalize((self.references.float() - origin) * scale)

    @cached_property
    def _process(self) -> "_GaussianProcess":
        assert self.labels is not None
        return _GaussianProcess(self._known, F.one_hot(self.labels.long()).float())


class _GaussianProcess:
    """A regression of one-hot `targets` [N, K] on points of length 1, [N, D]."""

    def __init__(self, known: Tensor, targets: Tensor) -> None:
        self._known = known
        self._targets = targets
        self._mean_distance = max(1 - float(known.mean(0).square().sum()), _LEAST_DISTANCE)
        covariance = self._kernel(known)
        covariance.diagonal().add_(NOISE)
        self._root = torch.linalg.cholesky(covariance)
        self._weights = torch.cholesky_solve(targets, self._root)

    def signs(self, points: Tensor) -> Tensor:
        """Return the two signs of novelty at each point, [M, 2]."""
        found = []
        for kernel in map(self._kernel, points.split(_BATCH)):
            explained = torch.linalg.solve_triangular(self._root, kernel.T, upper=False)
            found.append(_signs(kernel @ self._weights, 1 - explained.square().sum(0)))
        return torch.cat(found)

    def left_out(self) -> Tensor:
        """Return the signs of each known point, as the others alone would give them."""
        precision = torch.cholesky_inverse(self._root).diagonal()
        return _signs(self._targets - self._weights / precision[:, None], 1 / precision - NOISE)

    def _kernel(self, points: Tensor) -> Tensor:
        return (points @ self._known.T).sub_(1).div_(self._mean_distance).exp_()


def _signs(means: Tensor, variance: Tensor) -> Tensor:
    return torch.stack([variance.clamp_min(1e-6).log(), -means.norm(dim=1)], 1)


def _summed(signs: Tensor, moments: Tensor) -> np.ndarray:
    mean, deviation = moments
    return ((signs - mean) / deviation).sum(1).numpy()


def references_among(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the places of the images to keep. If there are too many, large classes give way."""
    shuffled = generator.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(place_in_class, kind="stable")[:MOST_REFERENCES]])
