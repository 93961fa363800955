"""Temperature scaling (Guo et al., 2017) and conformal sets (Sadinle et al., 2019)."""

from dataclasses import dataclass, field

import numpy as np

from discreta.errors import DiscretaError

PROBABILITY_FLOOR = 1e-6  # CL and Euler give exact zeros, whose logarithm must stay finite
MIN_MISTAKES = 10  # with none to learn from, the best temperature would be 0
_TEMPERATURES = (0.1, 10.0)
POOLED = -1
"""Stands for the label of rare classes that share a threshold (after Ding et al., 2023)."""
_LEAST_IMAGES = 9  # for a threshold at a coverage of 0.9
_MOST_IN_EVERY_SET = 10  # more rare classes than these are pooled, or sets would say nothing


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    true_probabilities: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """Of the calibration images, ascending. They are untempered, so that fitting the
    temperature on the same images does not touch the sets' guarantee."""
    labels: np.ndarray | None = None
    """Of the same images, or `POOLED`. A model of the first release lacks them."""

    @classmethod
    def of(
        cls, temperature: float, true_probabilities: np.ndarray, labels: np.ndarray, classes: int
    ) -> "Calibration":
        is_rare = np.bincount(labels, minlength=classes) < _LEAST_IMAGES
        if is_rare.sum() > _MOST_IN_EVERY_SET:
            labels = np.where(is_rare[labels], POOLED, labels)
        order = np.argsort(true_probabilities, kind="stable")
        return cls(temperature, true_probabilities[order], labels[order])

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
        """Return the `members` of each image's set, likeliest first."""
        inside = map(np.flatnonzero, self.members(probs, coverage, per_class))
        return [
            members[np.argsort(-row[members], kind="stable")]
            for row, members in zip(probs, inside, strict=True)
        ]

    def members(self, probs: np.ndarray, coverage: float, per_class: bool = False) -> np.ndarray:
        """Return a mask [N, K] of classes that hold the true one with probability `coverage`.

        With `per_class`, that holds for the images of each class, and for the pooled classes
        together. A class with too few calibration images to promise so much is in every set.
        """
        if not 0 < coverage < 1:
            raise DiscretaError(f"the coverage must lie between 0 and 1, and is {coverage}")
        if not self.has_sets:
            raise DiscretaError("this model and sampler have no calibration, which sets need")
        if not per_class:
            whole = np.array([len(self.true_probabilities)])
            return probs >= _thresholds(self.true_probabilities, whole, coverage)
        if self.labels is None:
            raise DiscretaError(
                "this model is too old for sets by class; run its train command again"
            )
        counts = np.bincount(self.labels - POOLED, minlength=1 + probs.shape[1])
        by_class = self.true_probabilities[np.argsort(self.labels, kind="stable")]
        thresholds = _thresholds(by_class, counts, coverage)
        return probs >= np.where(counts[1:] > 0, thresholds[1:], thresholds[0])


def fit_temperature(probs: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> float:
    """Fit to held-out `probs` [N, K], with each image counted by its weight."""
    if (probs.argmax(1) != labels).sum() < MIN_MISTAKES:
        return 1.0
    from scipy import optimize, special  # takes half a second, and predicting does without

    logits = _logits(probs).astype(np.float64)
    true = logits[np.arange(len(labels)), labels]

    def loss(temperature: float) -> float:
        each = special.logsumexp(logits / temperature, 1) - true / temperature
        return float(np.average(each, 0, weights))

    return float(optimize.minimize_scalar(loss, bounds=_TEMPERATURES).x)


def class_weights(labels: np.ndarray) -> np.ndarray:
    """Return a weight for each image, with which every class counts alike."""
    return 1 / np.bincount(labels)[labels]


def _thresholds(ascending: np.ndarray, counts: np.ndarray, coverage: float) -> np.ndarray:
    """Return a threshold for each of the consecutive groups that have these `counts`."""
    misses = np.minimum(((counts + 1) * (1 - coverage) + 1e-9).astype(int), counts)
    return np.where(misses > 0, ascending[counts.cumsum() - counts + misses - 1], 0)


def _logits(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, PROBABILITY_FLOOR))
