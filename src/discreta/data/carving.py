"""Carving held-out splits from training data, in the same way for labelled and captioned images."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np

from discreta.data.content import content_of
from discreta.data.images import Images
from discreta.randomness import Stream


@dataclass(frozen=True)
class Split(ABC):
    """The images at `rows` of a collection. A subclass adds what is known about each."""

    images: Images
    rows: np.ndarray
    group_of_row: np.ndarray | None = field(default=None, kw_only=True)
    """For each image of the collection, a number that only its copies share, if they are known."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def strata(self) -> np.ndarray:
        """The number of each image's stratum. Each is divided in the same proportion."""
        return np.zeros(len(self), dtype=np.int32)

    @property
    def groups(self) -> np.ndarray:
        """A number for each image, which only its copies in this split share."""
        return np.arange(len(self)) if self.group_of_row is None else self.group_of_row[self.rows]

    @property
    def digests(self) -> np.ndarray:
        """A 64-bit digest of each image's content."""
        return content_of(self.images).digests[self.rows]

    @abstractmethod
    def target(self, index: int) -> str:
        """Return what is said of an image: its label, or its first caption."""

    @abstractmethod
    def subset(self, selection: np.ndarray) -> Self:
        """Return the images that a mask or an array of indices selects."""

    def checked(self, skip_damaged: bool) -> Self:
        return self.subset(content_of(self.images).readable(self.rows, skip_damaged))

    def divide(self, share: float, seed: Sequence[int], at_least: int = 0) -> tuple[Self, Self]:
        """Return a stratified `share` of the images, and the rest. Copies stay together.

        An image and its copies count as one, in the stratum of the first of them. Every stratum
        leaves one in the rest and, if it has them to spare, gives `at_least`.
        """
        _, first, group = np.unique(self.groups, return_index=True, return_inverse=True)
        originals = np.sort(first)
        strata = self.strata[originals]
        shuffled = np.random.default_rng(seed).permutation(np.arange(len(strata), dtype=np.int32))
        by_stratum = originals[shuffled[np.argsort(strata[shuffled], kind="stable")]]
        counts = np.bincount(strata)
        taken = np.minimum(np.maximum(np.rint(counts * share), at_least), counts - 1)
        chosen = np.zeros(len(self), dtype=bool)
        for start, count in zip(np.cumsum(counts) - counts, taken.clip(0).astype(int), strict=True):
            chosen[by_stratum[start : start + count]] = True
        chosen = chosen[first[group]]
        # Copies under other labels may have taken all of a stratum with them.
        strata, examples = np.unique(self.strata, return_index=True)
        emptied = examples[~np.isin(strata, self.strata[~chosen])]
        chosen &= ~np.isin(group, group[emptied])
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
