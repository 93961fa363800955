"""Temperature scaling (Guo et al., 2017) and split conformal sets (Sadinle et al., 2019)."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import optimize, special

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

    @classmethod
    def fit(cls, probs: np.ndarray, labels: np.ndarray, temperature: bool) -> "Calibration":
        rows = np.arange(len(labels))
        fitted = 1.0
        if temperature and (probs.argmax(1) != labels).sum() >= MIN_MISTAKES:
            logits = _logits(probs).astype(np.float64)
            fitted = optimize.minimize_scalar(
                lambda t: -special.log_softmax(logits / t, 1)[rows, labels].mean(),
                bounds=_TEMPERATURES,
            ).x
        return cls(float(fitted), np.sort(probs[rows, labels]))

    @property
    def has_sets(self) -> bool:
        return len(self.true_probabilities) > 0

    def temper(self, probs: np.ndarray) -> np.ndarray:
        if self.temperature == 1:
            return probs
        return special.softmax(_logits(probs) / self.temperature, 1)

    def sets(self, probs: np.ndarray, coverage: float) -> list[np.ndarray]:
        """Return classes, likeliest first, that hold the true one with probability `coverage`.

        With too few calibration images to promise that much, every class is in every set.
        """
        if not 0 < coverage < 1:
            raise DiscretaError(f"the coverage must lie between 0 and 1, and is {coverage}")
        if not self.has_sets:
            raise DiscretaError("this model and sampler have no calibration, which sets need")
        misses = math.floor((len(self.true_probabilities) + 1) * (1 - coverage) + 1e-9)
        misses = min(misses, len(self.true_probabilities))
        threshold = self.true_probabilities[misses - 1] if misses else 0
        return [np.argsort(-row, kind="stable")[: (row >= threshold).sum()] for row in probs]


def _logits(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, PROBABILITY_FLOOR))
