"""Finding the copies of an image in all splits, and keeping them from leaking between splits."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from discreta.console import note, progress, warn
from discreta.data.carving import S, Split
from discreta.data.content import content_of
from discreta.data.images import Images
from discreta.data.likeness import COMPARED_FROM, Match, Picture, compare, folded, sketches_agree
from discreta.data.neighbours import nearest
from discreta.data.remembering import Memory
from discreta.errors import DiscretaError, first_few

_NEIGHBOURS = 4
_MOST_VERSIONS = 12
"""More near matches than this, all of one size, are shots from a fixed camera."""
_RANKS = {"train": 0, "validation": 1, "test": 2}


class Copy(NamedTuple):
    split: str
    """As it was given, before any was carved."""
    row: int
    name: str
    label: str
    left_out: bool


@dataclass(frozen=True)
class Copies:
    """The images that the data holds more than once."""

    groups: list[list[Copy]]
    images: Mapping[str, Images]
    """Of each split, to load a copy by its row."""

    @property
    def left_out(self) -> int:
        return sum(copy.left_out for group in self.groups for copy in group)


def without_leaks(
    splits: Mapping[str, S], cache_dir: str | None = None
) -> tuple[dict[str, S], Copies]:
    """Return the splits with their groups of copies marked, and a list of those groups.

    Of a group that spans splits, only the images in the last of train, validation and test stay.
    A validation split that is left empty is dropped, so that one is carved.
    """
    groups = dict(zip(splits, group_copies(list(splits.values()), cache_dir), strict=True))
    if unsteady := [name for name, s in splits.items() if not content_of(s.images).repeats]:
        note(f"copies were not looked for in {first_few(unsteady)}: the pixels change at each load")
    sizes = np.bincount(np.concatenate(list(groups.values())))
    last_rank = np.zeros(len(sizes), int)
    for name, numbers in groups.items():
        np.maximum.at(last_rank, numbers, _RANKS[name])
    kept = {}
    listed = defaultdict(list)
    for name, split in splits.items():
        numbers = groups[name]
        stays = last_rank[numbers] == _RANKS[name]
        for i in np.flatnonzero(sizes[numbers] > 1).tolist():
            row = int(split.rows[i])
            copy = Copy(name, row, split.images.name(row), split.target(i), not stays[i])
            listed[numbers[i]].append(copy)
        group_of_row = np.full(len(split.images), -1)
        group_of_row[split.rows] = numbers
        if stays.any():
            kept[name] = replace(split, group_of_row=group_of_row).subset(stays)
    copies = Copies(list(listed.values()), {name: split.images for name, split in splits.items()})
    _announce(copies, splits["train"], kept.get("train"))
    return kept, copies


def _announce(copies: Copies, given: Split, kept: Split | None) -> None:
    if not copies.groups:
        return
    examples = [" = ".join(copy.name for copy in group[:2]) for group in copies.groups[:3]]
    if kept is None:
        raise DiscretaError(
            f"every training image has a copy in the validation or test split, such as "
            f"{examples[0]}. Give those splits other images, or set data.find_copies=false"
        )
    count = sum(map(len, copies.groups))
    note(
        f"copies: {count:,} images are versions of {len(copies.groups):,}, and each group stays "
        f"in one split, such as {examples[0]}"
    )
    for name, word, later in (
        ("train", "training", "validation or test"),
        ("validation", "validation", "test"),
    ):
        if count := sum(c.left_out and c.split == name for group in copies.groups for c in group):
            note(f"left out {count:,} {word} images that have a copy in the {later} split")
    is_lost = ~np.isin(given.strata, kept.strata)
    if lost := sorted({repr(given.target(i)) for i in np.flatnonzero(is_lost).tolist()}):
        warn(f"no training image of {first_few(lost)} is left: each has a held-out copy")


def copies_among(other: Split, known: Split, any_label: bool = False) -> np.ndarray:
    """Return for each image of `other` the index of a copy of it in `known`, or -1."""
    pool = _Pool([known, other], any_label)
    groups = pool.groups()
    index = np.full(len(groups), -1)
    numbers, first = np.unique(groups[: len(known)], return_index=True)
    index[numbers] = first
    return index[groups[len(known) :]]


def group_copies(splits: Sequence[Split], cache_dir: str | None = None) -> list[np.ndarray]:
    """Return a number for each image of each split, which only its copies share."""
    for split in splits:
        content_of(split.images, cache_dir)
    pool = _Pool(splits)
    key = np.zeros(1, np.uint64)
    memory = Memory(cache_dir, pool.signature())
    groups = np.zeros((1, len(pool.digests)), np.int32)
    with memory.turn():
        if not memory.recall(key, "groups", groups).all():
            groups[0] = pool.groups()
            memory.keep(key, {"groups": groups})
    return np.split(groups[0], pool.starts[1:-1])


class _Pool:
    """The images of several splits, numbered one after the other."""

    def __init__(self, splits: Sequence[Split], any_label: bool = False) -> None:
        self._splits = splits
        self._any_label = any_label
        self.starts = np.cumsum([0, *map(len, splits)])
        self.digests = np.concatenate([split.digests for split in splits])
        self._is_comparable = np.concatenate([_comparable(split) for split in splits])
        self._picture = lru_cache(16)(self._load)

    def signature(self) -> bytes:
        """Return a digest of all that the groups depend on."""
        digest = hashlib.sha256(self.digests.tobytes() + self._is_comparable.tobytes())
        for split in self._splits:
            targets = "\0".join(map(split.target, range(len(split))))
            digest.update(
                ascii((split.images.pixel_range, split.images.decoding, targets)).encode()
            )
        return digest.digest()

    def groups(self) -> np.ndarray:
        """Return for each image the number of its group's original.

        Each member is a copy of the original itself, and not just of another member, so a run of
        slowly changing frames does not chain into one group.
        """
        comparable = np.flatnonzero(self._is_comparable)
        _, first, same = np.unique(self.digests[comparable], return_index=True, return_inverse=True)
        neighbours = self._neighbours(np.sort(comparable[first]))
        original = np.arange(len(self.digests))
        taken: set[int] = set()
        for image in progress(sorted(neighbours), "comparing images"):
            if image not in taken:
                taken.add(image)
                members = self._copies_of(image, neighbours, taken)
                original[members] = image
                taken.update(members)
        original[comparable] = original[comparable[first][same]]
        return original

    @cached_property
    def _sketches(self) -> np.ndarray:
        return np.concatenate([content_of(s.images).sketches()[s.rows] for s in self._splits])

    def _neighbours(self, images: np.ndarray) -> dict[int, list[int]]:
        """Return, for the images that have any, a few others whose sketches agree with theirs."""
        neighbours = defaultdict(list)
        found = nearest(folded(self._sketches[images]), _NEIGHBOURS)
        for start in range(0, len(images), 4096):
            places, ranks = np.nonzero(found[start : start + 4096] >= 0)
            pairs = images[np.stack([start + places, found[start + places, ranks]])]
            agree = sketches_agree(*self._sketches[pairs]).any(axis=0)
            for one, other in pairs.T[agree].tolist():
                neighbours[one].append(other)
                neighbours[other].append(one)
        return neighbours

    def _copies_of(
        self, image: int, neighbours: Mapping[int, list[int]], taken: set[int]
    ) -> list[int]:
        """Return the copies among an image's neighbours, among their neighbours, and so on."""
        members: list[int] = []
        shots: list[int] = []
        tried = {image}
        waiting = list(neighbours[image])
        while waiting:
            if (other := waiting.pop()) in tried or other in taken:
                continue
            tried.add(other)
            if (match := self._match(image, other)) is not Match.NONE:
                is_shot = (
                    match is Match.NEAR and self._picture(other).size == self._picture(image).size
                )
                (shots if is_shot else members).append(other)
                waiting += neighbours[other]
        if len(shots) <= _MOST_VERSIONS:
            return members + shots
        taken.update(shots)
        return members

    def _match(self, one: int, other: int) -> Match:
        as_it_is, as_mirrored = sketches_agree(*self._sketches[[[one], [other]]])[:, 0]
        if as_mirrored and not self._any_label:  # `b` is no copy of `d`
            as_mirrored = self._target(one) == self._target(other)
        for mirrored in compress((False, True), (as_it_is, as_mirrored)):
            match = compare(self._picture(one), self._picture(other), mirrored)
            if match is not Match.NONE:
                return match
        return Match.NONE

    def _place(self, image: int) -> tuple[Split, int]:
        part = int(np.searchsorted(self.starts, image, side="right")) - 1
        return self._splits[part], image - int(self.starts[part])

    def _target(self, image: int) -> str:
        split, index = self._place(image)
        return split.target(index)

    def _load(self, image: int) -> Picture:
        split, index = self._place(image)
        return Picture(split.images.preview(int(split.rows[index]), COMPARED_FROM))


def _comparable(split: Split) -> np.ndarray:
    content = content_of(split.images)
    return ~np.isin(split.rows, list(content.problems)) & content.repeats
