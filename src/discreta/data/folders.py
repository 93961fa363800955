"""Finding the files that matter in a folder, among those that systems and tools leave."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from discreta.console import warn
from discreta.data.masks import FEW_FOLDERS, are_masks, is_named_as_masks
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing
from discreta.ownership import LEDGER, REPORT_FILES, is_ours

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif", ".hif"),
)
UNREADABLE_SUFFIXES = (".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr")
CAPTION_SUFFIXES = (".txt", ".caption", ".captions", ".cap")
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin"}
_RECORDS = ("run.json", "conversion.json")
_FILE = re.compile(r"\.(?:[a-z][a-z0-9]{1,3}|[A-Z]{3,4}|parquet|jsonl|caption)$")
_MASK = re.compile(r"(.+)[-_.](mask|masklabel|condlabel)(?:_\d+)?\.\w+", re.IGNORECASE)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def stem(path: str) -> str:
    """Return a file's name without its folder and suffix."""
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def is_note(path: str) -> bool:
    return stem(path).lower().startswith(("readme", "license", "licence", "copying"))


class _Listing(NamedTuple):
    """Files' names are sorted and joined by "/", which takes a quarter of a list's memory."""

    images: str
    others: str
    folders: list["Folder"]
    broken_links: list[str]


class Folder:
    """A folder that is listed once, when first needed. Links are followed, but not in circles.

    Paths are strings, for pathlib takes ten times as long and would intern every file's name.
    In a data set (`is_data`), a broken link is an error and folders of masks are set apart.
    """

    def __init__(self, path: PathLike, is_data: bool = False, trail: tuple[str, ...] = ()) -> None:
        """`trail` has the real paths of the folders down to this one."""
        self.path = os.fspath(path)
        self._is_data = is_data
        self._trail = trail or (os.path.realpath(path),)
        self.name = self.path.rpartition(os.sep)[2]
        self.prefix = self.path.removesuffix(os.sep) + os.sep

    @cached_property
    def _listing(self) -> _Listing:
        *above, real = self._trail
        if real in above:
            return _Listing("", "", [], [])
        images: list[str] = []
        others: list[str] = []
        folders = {}
        broken = []
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if entry.is_dir():
                        link = entry.is_symlink() and os.path.realpath(entry)
                        folders[entry.name] = link or f"{real}/{entry.name}"
                    elif (name := entry.name)[0] != ".":
                        (images if name.lower().endswith(IMAGE_SUFFIXES) else others).append(name)
                        if entry.is_symlink() and not _FILE.search(name) and not entry.is_file():
                            broken.append(entry.path)
        except OSError as error:
            raise DiscretaError(f"{error.filename or self.path}: {error.strerror}") from error
        inside = [
            Folder(self.prefix + name, self._is_data, (*self._trail, folders[name]))
            for name in sorted(filterfalse(is_clutter, folders))
        ]
        return _Listing("/".join(sorted(images)), "/".join(sorted(others)), inside, broken)

    def _holds(self, name: str) -> bool:
        return f"/{name}/" in f"/{self._listing.others}/"

    @cached_property
    def is_run(self) -> bool:
        return any(self._holds(name) and is_ours(Path(self.path, name)) for name in _RECORDS)

    @cached_property
    def report_files(self) -> set[str]:
        """What a report of Discreta's has put here. Its page may have been edited since."""
        page = REPORT_FILES[0]
        if self._holds(page) and (
            Path(self.path, LEDGER).exists() or is_ours(Path(self.path, page))
        ):
            return {self.prefix + name for name in REPORT_FILES}
        return set()

    @cached_property
    def is_output(self) -> bool:
        """Whether Discreta wrote this folder: a run, or a report that lies beside no data."""
        return self.is_run or bool(self.report_files and not self.has_images)

    @property
    def all_subfolders(self) -> list["Folder"]:
        return self._listing.folders

    @cached_property
    def subfolders(self) -> list["Folder"]:
        if self._is_data and (links := self._listing.broken_links):
            raise DiscretaError(
                f"{min(links)}: a broken link to {Path(min(links)).readlink()}, where a class or "
                "a split may be missing. Restore or mount what it points to, or remove the link"
            )
        return [folder for folder in self.all_subfolders if not folder.is_output]

    @cached_property
    def mask_folders(self) -> list["Folder"]:
        """The subfolders, such as `masks/`, that hold the masks of another one's images."""
        named = [f for f in self.subfolders if self._is_data and is_named_as_masks(f.name)]
        is_few = len(self.subfolders) <= FEW_FOLDERS
        others = [f for f in self.subfolders if named and (is_few or "images" in f.name.lower())]
        return [
            masks
            for masks in named
            if any(
                are_masks(masks.name, masks.all_images(), other.name, other.all_images())
                for other in others[:FEW_FOLDERS]
            )
        ]

    @cached_property
    def image_folders(self) -> list["Folder"]:
        """The subfolders that hold an image, at any depth, and are not masks."""
        return [f for f in self.subfolders if f.has_images and f not in self.mask_folders]

    @cached_property
    def has_images(self) -> bool:
        return bool(self.images() or self.image_folders)

    def files(self, suffixes: tuple[str, ...]) -> list[str]:
        """Return the files with these endings, none of which is an image's."""
        names = self._listing.others
        if not any(map(names.lower().__contains__, suffixes)):
            return []
        return [self.prefix + name for name in names.split("/") if name.lower().endswith(suffixes)]

    def images_and_masks(self) -> list[str]:
        return [self.prefix + name for name in self._listing.images.split("/") if name]

    @cached_property
    def masks(self) -> set[str]:
        """The images that a trainer or an annotation tool keeps beside a picture of that name."""
        if not any(map(self._listing.images.lower().__contains__, ("mask", "condlabel"))):
            return set()
        images = self.images_and_masks()
        pictures, captioned = set(map(stem, images)), set(map(stem, self.files(CAPTION_SUFFIXES)))
        return {
            image
            for image in images
            if (match := _MASK.fullmatch(image.removeprefix(self.prefix)))
            and (match[1] in pictures or match[2].endswith("label"))
            and stem(image) not in captioned
        }

    def images(self) -> list[str]:
        others = self.masks | self.report_files
        return list(filterfalse(others.__contains__, self.images_and_masks()))

    def tree(self, with_masks: bool = True) -> Iterator["Folder"]:
        """Yield this folder and all below it, each before those that it holds."""
        yield self
        for folder in self.subfolders:
            if with_masks or folder not in self.mask_folders:
                yield from folder.tree(with_masks)

    def all_files(self, suffixes: tuple[str, ...]) -> list[str]:
        return [file for folder in self.tree() for file in folder.files(suffixes)]

    def all_images(self) -> Iterator[str]:
        """Yield the images at any depth, with files and folders in one order of their names."""
        folders = {folder.path: folder for folder in self.image_folders}
        for path in sorted([*self.images(), *folders]):
            if path in folders:
                yield from folders[path].all_images()
            else:
                yield path


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [Path(file) for file in Folder(folder).files(suffixes)]


def expand(paths: Iterable[PathLike]) -> list[str]:
    """Return the files as given, with each folder replaced by the images under it."""
    files = []
    for path in map(existing, paths):
        if not path.is_dir():
            files.append(str(path))
            continue
        folder = Folder(path)
        if unreadable := folder.all_files(UNREADABLE_SUFFIXES):
            warn(
                f"{len(unreadable):,} pictures such as {unreadable[0]} are left out, because their "
                "format cannot be read; convert them to JPEG or PNG"
            )
        if not folder.has_images:
            raise DiscretaError(f"{path}: no images in this folder")
        images = (
            image
            for inner in folder.tree()
            for image in inner.images_and_masks()
            if image not in inner.report_files
        )
        files += sorted(images, key=lambda file: Path(file).parts)
    return files
