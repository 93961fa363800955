"""Temperature scaling (Guo et al., 2017) and conformal sets (Sadinle et al., 2019)."""

import math
from dataclasses import dataclass, field

import numpy as np

from discreta.errors import DiscretaError

PROBABILITY_FLOOR = 1e-6  # CL and Euler give exact zeros, whose logarithm must stay finite
MIN_MISTAKES = 10  # with none to learn from, the best temperature would be 0
_TEMPERATURES = (0.1, 10.0)


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    true_probabilities: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """Of the calibration images, ascending. They are untempered, so that fitting the
    temperature on the same images does not touch the sets' guarantee."""
    labels: np.ndarray | None = None
    """Of the same images. A model of the first release lacks them."""

    @classmethod
    def fit(
        cls,
        probs: np.ndarray,
        labels: np.ndarray,
        temperature: bool,
        weights: np.ndarray | None = None,
    ) -> "Calibration":
        rows = np.arange(len(labels))
        fitted = 1.0
        if temperature and (probs.argmax(1) != labels).sum() >= MIN_MISTAKES:
            from scipy import optimize, special  # takes half a second, and predicting does without

            logits = _logits(probs).astype(np.float64)
            fitted = optimize.minimize_scalar(
                lambda t: -np.average(special.log_softmax(logits / t, 1)[rows, labels], 0, weights),
                bounds=_TEMPERATURES,
            ).x
        order = np.argsort(probs[rows, labels], kind="stable")
        return cls(float(fitted), probs[rows, labels][order], labels[order])

    @property
    def has_sets(self) -> bool:
        return len(self.true_probabilities) > 0

    def temper(self, probs: np.ndarray) -> np.ndarray:
        if self.temperature == 1:
            return probs
        logits = _logits(probs) / self.temperature
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    def sets(self, probs: np.ndarray, coverage: float, per_class: bool = False) -> list[np.ndarray]:
        """Return classes, likeliest first, that hold the true one with probability `coverage`.

        With `per_class`, that holds for the images of each class. A class with too few
        calibration images to promise so much is in every set.
        """
        if not 0 < coverage < 1:
            raise DiscretaError(f"the coverage must lie between 0 and 1, and is {coverage}")
        if not self.has_sets:
            raise DiscretaError("this model and sampler have no calibration, which sets need")
        groups = [self.true_probabilities]
        if per_class:
            if self.labels is None:
                raise DiscretaError(
                    "this model is too old for sets by class; run its train command again"
                )
            groups = [self.true_probabilities[self.labels == k] for k in range(probs.shape[1])]
        members = probs >= np.array([_threshold(group, coverage) for group in groups])
        ranked = np.argsort(-probs, axis=1, kind="stable")
        return [order[inside[order]] for order, inside in zip(ranked, members, strict=True)]


def class_weights(labels: np.ndarray) -> np.ndarray:
    """Return a weight for each image, with which every class counts alike."""
    return 1 / np.bincount(labels)[labels]


def _threshold(ascending: np.ndarray, coverage: float) -> float:
    misses = min(math.floor((len(ascending) + 1) * (1 - coverage) + 1e-9), len(ascending))
    return ascending[misses - 1] if misses else 0


def _logits(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, PROBABILITY_FLOOR))
