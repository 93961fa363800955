"""Carving held-out splits from training data, in the same way for labelled and captioned images."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np

from discreta.data.content import content_of
from discreta.data.images import Images
from discreta.randomness import Stream

_SPARE = 1 / 3
"""The share of a stratum's images that may go to make up `at_least`, once it has given one."""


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

    def shuffled(self) -> np.ndarray:
        """Return the indices of the images, in a random order that is always the same."""
        return np.random.default_rng(0).permutation(len(self))

    def some(self, most: int) -> Self:
        """Return a fixed sample. It keeps its order, which is the quickest to read from shards."""
        return self.subset(np.sort(self.shuffled()[:most]))

    def checked(self, skip_damaged: bool) -> Self:
        return self.subset(content_of(self.images).readable(self.rows, skip_damaged))

    def divide(
        self, share: float, seed: Sequence[int], at_least: int = 0, kept: np.ndarray | None = None
    ) -> tuple[Self, Self]:
        """Return a stratified `share` of the images, and the rest. Copies stay together.

        An image and its copies count as one, in the stratum of the first of them. Every stratum
        leaves one in the rest and, if it has them to spare, gives `at_least`. Images with the
        digests `kept`, and their copies, stay in the rest.
        """
        _, first, group, sizes = np.unique(
            self.groups, return_index=True, return_inverse=True, return_counts=True
        )
        originals = np.sort(first)
        strata = self.strata[originals]
        shuffled = np.random.default_rng(seed).permutation(np.arange(len(strata), dtype=np.int32))
        by_stratum = originals[shuffled[np.argsort(strata[shuffled], kind="stable")]]
        # Stored runs from before the search for copies must find their splits again.
        spare = 1.0 if self.group_of_row is None else _SPARE
        is_kept = np.zeros(len(sizes), dtype=bool)
        if kept is not None:
            is_kept[group[np.isin(self.digests, kept)]] = True
        chosen = np.zeros(len(self), dtype=bool)
        for members in np.split(by_stratum, np.cumsum(np.bincount(strata))[:-1]):
            groups = group[members]
            chosen[members] = _held_out(sizes[groups], ~is_kept[groups], share, at_least, spare)
        chosen = chosen[first[group]]
        # Copies under other labels may have taken all of a stratum with them.
        strata, examples = np.unique(self.strata, return_index=True)
        emptied = examples[~np.isin(strata, self.strata[~chosen])]
        chosen &= ~np.isin(group, group[emptied])
        return self.subset(chosen), self.subset(~chosen)


def _held_out(
    sizes: np.ndarray, is_free: np.ndarray, share: float, at_least: int, spare: float
) -> np.ndarray:
    """Return a mask of the groups to hold out: the first `share` of groups with these sizes.

    A group is passed over if it is not free, or if with it twice the share of the images would go,
    or half of those that should stay.
    """
    total = sizes.sum()
    wanted = min(round(len(sizes) * share), len(sizes) - 1)
    room = total * min(2 * share, (1 + share) / 2)
    taken = np.zeros(len(sizes), dtype=bool)
    count = images = 0
    for place in np.flatnonzero(is_free):
        if count >= wanted:
            break
        if images + sizes[place] <= room:
            taken[place] = True
            count += 1
            images += sizes[place]
    left = np.flatnonzero(is_free & ~taken)
    smallest = left[np.argsort(sizes[left], kind="stable")]
    for place in smallest[: max(0, min(at_least, len(sizes) - 1) - count)]:
        images += sizes[place]
        taken[place] = not taken.any() or images <= spare * total
    return taken


S = TypeVar("S", bound=Split)


def carve(
    given: Mapping[str, S],
    seed: int,
    validation: float,
    calibration: float = 0,
    at_least: int = 1,
    kept: np.ndarray | None = None,
) -> dict[str, S]:
    """Return the splits with a "calibration" one, and with a "validation" one if they lack it.

    Both come out of "train", and their sizes are shares of it. Either may be empty.
    """
    splits = dict(given)
    train = splits["train"]
    if "validation" not in splits:
        stream = [seed, Stream.VALIDATION_SPLIT]
        splits["validation"], train = train.divide(validation, stream, at_least, kept)
        calibration /= 1 - validation
    stream = [seed, Stream.CALIBRATION_SPLIT]
    splits["calibration"], splits["train"] = train.divide(calibration, stream, kept=kept)
    return splits
