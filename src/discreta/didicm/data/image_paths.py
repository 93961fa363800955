"""What the audit calls an image, and which image such a name means, wherever the data is now."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from discreta.data.images import FileImages, Images
from discreta.data.labelled import Labelled


class Found(NamedTuple):
    split: str
    place: int
    path: str
    name: str


@dataclass(frozen=True)
class ImagePaths:
    splits: Mapping[str, Labelled]
    source: str | None
    """The data's path."""

    def path(self, images: Images, row: int, split: str) -> str:
        """Return an image's file or, if it has none, the data's path with its split and row."""
        if isinstance(images, FileImages):
            return images.path(row)
        is_carved = "train" in self.splits and images is self.splits["train"].images
        return f"{self.source or 'data'}/{'train' if is_carved else split}/{row}"

    def name(self, path: str) -> str:
        """Return a path without its owner's folders."""
        return Path(os.path.relpath(path, self._home)).as_posix()

    def find(self, cells: Iterable[str]) -> dict[str, list[Found]]:
        """Return the images that each cell can mean.

        A cell is the end of an image's path, or the whole path that it had before the data moved.
        """
        wanted = {cell: _parts(cell) for cell in cells}
        file_names = {parts[-1] for parts in wanted.values() if parts}
        by_name: defaultdict[tuple[str, ...], list[Found]] = defaultdict(list)
        by_end: defaultdict[tuple[str, ...], list[Found]] = defaultdict(list)
        for split, data in self.splits.items():
            for index, row in enumerate(data.rows.tolist()):
                path = self.path(data.images, row, split)
                if _plain(path).rpartition("/")[2].strip() in file_names:
                    image = Found(split, index, path, self.name(path))
                    by_name[_parts(image.name)].append(image)
                    parts = _parts(path)
                    for start in range(len(parts)):
                        by_end[parts[start:]].append(image)

        def meant(cell: str, parts: tuple[str, ...]) -> list[Found]:
            if not PureWindowsPath(cell).root:
                return by_name[parts] or by_end[parts]
            ends = (by_name[parts[start:]] for start in range(len(parts)))
            moved = next(filter(None, ends), [])
            return by_end[parts] or [image for image in moved if not _differ(cell, image.path)]

        return {cell: meant(cell, parts) for cell, parts in wanted.items()}

    @cached_property
    def _home(self) -> Path:
        """The data's folder or, if its images lie elsewhere, the folder that holds them all."""
        source = Path(self.source or "data")
        home = source.parent if source.is_file() else source
        folders = [
            Path(end(data.images.paths())).parent
            for data in self.splits.values()
            if isinstance(data.images, FileImages)
            for end in (min, max)
        ]
        if all(folder.is_relative_to(home) for folder in folders):
            return home
        return Path(os.path.commonpath([folder.absolute() for folder in folders]))


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/")


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in _plain(path).split("/") if part not in ("", ".", ".."))


def _differ(earlier: str, path: str) -> bool:
    """Whether both are files, and so the first is another image whose path ends alike."""
    are_files = os.path.isfile(earlier) and os.path.isfile(path)  # noqa: PTH113
    return are_files and not filecmp.cmp(earlier, path, shallow=False)
