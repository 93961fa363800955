"""What a reader of one layout is given, and how it puts together what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from discreta.data.config import DataSection
from discreta.data.folders import Folder
from discreta.data.images import FileImages
from discreta.data.split_names import splits_of_folders
from discreta.data.tables import Table
from discreta.data.targets import LABELS, Target, Values
from discreta.errors import DiscretaError

IN_OUTPUT = "in a run folder or a report"


class Unused(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True)
class Reading:
    layout: str
    """A few words for the user."""
    splits: dict[str, Any]
    """`Labelled` or `Captioned` images, under "train", "validation" and "test"."""
    sources: Sequence[str] = ()
    """The tables, caption files and shards that were used."""
    dropped: Sequence[Unused] = ()
    """What was left out inside those files."""


@dataclass(frozen=True)
class Survey:
    """One attempt to read a folder, for labels or for captions."""

    target: Target
    readers: Sequence["Reader"]
    table: Callable[[str], Table]
    """Reads a table once, however many readers look at it."""
    config: DataSection
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a file, or an image below a folder, is left out, if in the end it is."""
    dropped: dict[str, list[Unused]] = field(default_factory=dict)
    """The rows that each table leaves out, if in the end it is used."""
    folder_names: set[str] = field(default_factory=set)
    """Labels that are the names of folders, and so are never several labels in one."""
    numbered: set[str] = field(default_factory=set)
    """Labels that are the names of class numbers, and so are classes exactly as they are spelt."""

    def read(self, folder: Folder) -> Reading | None:
        return next(filter(None, (reader(folder, self) for reader in self.readers)), None)


Reader = Callable[[Folder, Survey], Reading | None]
"""Returns None for a folder in another layout, and raises for a faulty one in its own."""


def splits_by_folder(values: Mapping[str, Values], root: str, target: Target) -> dict[str, str]:
    """Return each file's split, as the folders between `root` and the file name it."""
    folders = [file.removeprefix(root).rpartition("/")[0] for file in values]
    inside = {folder for folder in set(folders) if not folder.startswith("/")}
    classes = {name for found in values.values() for name in found} if target is LABELS else ()
    named = splits_of_folders(inside, classes)
    return {file: named.get(folder, "train") for file, folder in zip(values, folders, strict=True)}


def gather(
    values: Mapping[str, Values], splits: Mapping[str, str], root: str, target: Target, source: str
) -> dict[str, Any]:
    """Return the images in sorted order, so that every layout of one data set trains alike."""
    if not values:
        raise DiscretaError(f"{source}: no images found")
    files: dict[str, list[str]] = {}
    for file in sorted(values):
        files.setdefault(splits[file], []).append(file)
    return {
        split: target.split(FileImages(root, found), [values[file] for file in found], source)
        for split, found in files.items()
    }


def joined(layout: str, parts: Sequence[tuple[str, Reading]], place: str) -> Reading:
    """Return one reading of several, each of which is named as a split.

    The training one may set validation or test images apart itself, as by a split column.
    """
    splits: dict[str, Any] = {}
    for name, part in parts:
        own = part.splits
        if len(own) == 1:
            own = {name: next(iter(own.values()))}
        if twice := own.keys() & splits.keys() or (name != "train" and own.keys() - {name}):
            raise DiscretaError(
                f"{place}: the {name} split holds images of the {min(twice)} split too; "
                "keep each split in one place"
            )
        splits |= own
    sources = [source for _, part in parts for source in part.sources]
    return Reading(layout, splits, sources, [item for _, part in parts for item in part.dropped])
