"""Carving held-out splits from training data, in the same way for labelled and captioned images."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from discreta.data.images import Images, readable
from discreta.randomness import Stream


@dataclass(frozen=True)
class Split(ABC):
    """The images at `rows` of a collection. A subclass adds what is known about each."""

    images: Images
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def strata(self) -> np.ndarray:
        """The number of each image's group. Every group is divided in the same proportion."""
        return np.zeros(len(self), dtype=np.int32)

    @abstractmethod
    def subset(self, selection: np.ndarray) -> Self:
        """Return the images that a mask or an array of indices selects."""

    def checked(self, skip_damaged: bool) -> Self:
        return self.subset(readable(self.images, self.rows, skip_damaged))

    def divide(self, share: float, seed: Sequence[int], at_least: int = 0) -> tuple[Self, Self]:
        """Return a stratified `share` of the images, and the rest.

        Every stratum leaves an image in the rest and, if it has them to spare, gives `at_least`.
        """
        shuffled = np.random.default_rng(seed).permutation(np.arange(len(self), dtype=np.int32))
        by_stratum = shuffled[np.argsort(self.strata[shuffled], kind="stable")]
        counts = np.bincount(self.strata)
        taken = np.minimum(np.maximum(np.rint(counts * share), at_least), counts - 1)
        chosen = np.zeros(len(self), dtype=bool)
        for start, count in zip(np.cumsum(counts) - counts, taken.clip(0).astype(int), strict=True):
            chosen[by_stratum[start : start + count]] = True
        return self.subset(chosen), self.subset(~chosen)


S = TypeVar("S", bound=Split)


def carve(
    given: Mapping[str, S], seed: int, validation: float, calibration: float = 0, at_least: int = 1
) -> dict[str, S]:
    """Return the splits with a "calibration" one, and with a "validation" one if they lack it.

    Both come out of "train", and their sizes are shares of it. Either may be empty.
    """
    splits, left = dict(given), 1.0
    if "validation" not in splits:
        stream, left = [seed, Stream.VALIDATION_SPLIT], 1 - validation
        splits["validation"], splits["train"] = splits["train"].divide(validation, stream, at_least)
    stream = [seed, Stream.CALIBRATION_SPLIT]
    splits["calibration"], splits["train"] = splits["train"].divide(calibration / left, stream)
    return splits
