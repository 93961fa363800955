"""How unlike the training images an image is, by its nearest features (Sun et al., 2022)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 3
FALSE_ALARMS = 0.05
MOST_REFERENCES = 4000
# Taking off the whole mean finds a new class best, and leaving it finds a new kind of picture best.
_CENTRING = 0.5
_LEAST_VARIANCE = 0.1  # of the mean variance, for a feature that training images leave constant


@dataclass(frozen=True)
class NoveltyDetector:
    references: Tensor
    """Features of training images, of length 1, in fp16."""
    threshold: float
    """The novelty that 5% of familiar images exceed."""

    @classmethod
    def fit(cls, trained: Tensor, unseen: Tensor, weights: np.ndarray | None = None) -> Self:
        """`unseen` are features of images that the trunk has not been trained on.

        If it has been trained on none, they may be `trained` itself: each then leaves itself out.
        """
        unset = cls(F.normalize(trained.cpu()).half(), np.inf)
        distances = unset.novelty(unseen, skip=int(unseen is trained))
        threshold = np.quantile(distances, 1 - FALSE_ALARMS, method="inverted_cdf", weights=weights)
        return cls(unset.references, float(threshold))

    def novelty(self, features: Tensor, skip: int = 0) -> np.ndarray:
        """Return the mean cosine distance to the nearest references, after the first `skip`."""
        origin, scale, known = self._space
        count, nearest = min(NEIGHBOURS + skip, len(known)), []
        for part in features.cpu().split(1024):
            cosines = F.normalize((F.normalize(part) - origin) * scale) @ known.T
            nearest.append(cosines.topk(count).values[:, skip:])
        return (1 - torch.cat(nearest).mean(1)).numpy()

    @cached_property
    def _space(self) -> tuple[Tensor, Tensor, Tensor]:
        """The origin and the scale that even out the features, and the references after them."""
        variance, mean = torch.var_mean(references := self.references.float(), 0, correction=0)
        origin = _CENTRING * mean
        scale = (variance + _LEAST_VARIANCE * variance.mean() + 1e-12).rsqrt()
        return origin, scale, F.normalize((references - origin) * scale)


def references_among(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the places of the images to keep. If there are too many, large classes give way."""
    shuffled = generator.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(place_in_class, kind="stable")[:MOST_REFERENCES]])
