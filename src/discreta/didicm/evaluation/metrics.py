"""Accuracy and the quality of probabilities."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from discreta.didicm.prediction.calibration import PROBABILITY_FLOOR, class_weights
from discreta.didicm.prediction.inference import Inference

BINS = 15
NOTHING_MEASURED = (
    "Nothing could be measured: every class has one image, which the head that is tested on it has "
    "not seen. Add images, or a test folder."
)
TOP = 5
"""With no more classes than this, top-5 is always 100%, and is not shown."""


def paired(
    results: Iterable[Inference], labels: np.ndarray
) -> Iterator[tuple[Inference, np.ndarray]]:
    """Yield each batch of results with its share of the labels."""
    start = 0
    for result in results:
        yield result, labels[start : start + len(result.probs)]
        start += len(result.probs)


def on_seen_images(metrics: Mapping[str, Any]) -> str:
    """Say what became of the images that trained the model, if there were any."""
    fates = {
        "out_of_fold": "were each scored by a head that was fitted without it",
        "left_out": "were left out",
    }
    return " ".join(
        f"{metrics[key]:,} images that the model has learned from, or copies of them, {fate}."
        for key, fate in fates.items()
        if metrics[key]
    )


@dataclass(frozen=True)
class Outcomes:
    """What the metrics need of each image. Ranks exchange these, and not K probabilities."""

    label: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    true_probability: np.ndarray
    true_rank: np.ndarray
    brier: np.ndarray

    @classmethod
    def of(cls, probs: np.ndarray, labels: np.ndarray) -> "Outcomes":
        true = np.take_along_axis(probs, labels[:, None], 1)
        # Ties go to the earlier class, as in argmax, so a zero does not share a top rank.
        ahead = (probs > true) | ((probs == true) & (np.arange(probs.shape[1]) < labels[:, None]))
        brier = np.square(probs).sum(1) - 2 * true[:, 0] + 1
        return cls(labels, probs.argmax(1), probs.max(1), true[:, 0], ahead.sum(1), brier)

    @classmethod
    def join(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    @property
    def correct(self) -> np.ndarray:
        return self.true_rank == 0

    def summary(self) -> dict[str, Any]:
        counts, confidence, accuracy = self.reliability()
        floored = np.maximum(self.true_probability, PROBABILITY_FLOOR, dtype=np.float64)
        return {
            "count": len(self.label),
            "top1": float(self.correct.mean()),
            "balanced_top1": float(np.average(self.correct, weights=class_weights(self.label))),
            "top5": float((self.true_rank < TOP).mean()),
            "nll": float(-np.log(floored).mean()),
            "brier": float(self.brier.mean(dtype=np.float64)),
            "ece": float(np.average(np.abs(confidence - accuracy), weights=counts)),
        }

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the count, mean confidence and accuracy of each bin that holds an image."""
        bins = np.minimum((self.confidence * BINS).astype(int), BINS - 1)
        counts = np.bincount(bins)
        used = counts > 0
        confidence, accuracy = (
            np.bincount(bins, values)[used] / counts[used]
            for values in (self.confidence, self.correct)
        )
        return counts[used], confidence, accuracy

    def accuracy_by_coverage(self) -> tuple[np.ndarray, np.ndarray]:
        """Return shares of the images, and the accuracy on each share that is most confident."""
        kept = np.arange(1, len(self.label) + 1)
        hits = np.cumsum(self.correct[np.argsort(-self.confidence, kind="stable")])
        return kept / len(kept), hits / kept

    def per_class(self, classes: Sequence[str]) -> list[dict[str, Any]]:
        counts, predicted, hits = (
            np.bincount(values, minlength=len(classes)).tolist()
            for values in (self.label, self.predicted, self.label[self.correct])
        )
        return [
            {
                "class": name,
                "count": count,
                "recall": hit / count if count else None,
                "precision": hit / chosen if chosen else None,
            }
            for name, count, chosen, hit in zip(classes, counts, predicted, hits, strict=True)
        ]
