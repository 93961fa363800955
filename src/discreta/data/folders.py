"""Finding the files that matter in a folder, among those that systems and tools leave."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from discreta.console import warn
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif", ".hif"),
)
UNREADABLE_SUFFIXES = (".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr")
CAPTION_SUFFIXES = (".txt", ".caption", ".captions", ".cap")
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin"}
_MASK = re.compile(r"(.+)[-_.](mask|masklabel|condlabel)(?:_\d+)?\.\w+", re.IGNORECASE)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def stem(path: str) -> str:
    """Return a file's name without its folder and suffix."""
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def is_note(path: str) -> bool:
    return stem(path).lower().startswith(("readme", "license", "licence", "copying"))


class Folder:
    """A folder that is listed once, when first needed. Links are followed, but not in circles.

    Paths are strings, for pathlib takes ten times as long and would intern every file's name.
    """

    def __init__(self, path: PathLike, above: frozenset[str] = frozenset()) -> None:
        self.path, self._above = os.fspath(path), above
        self.name = self.path.rpartition(os.sep)[2]
        self.prefix = self.path.removesuffix(os.sep) + os.sep

    @cached_property
    def _listing(self) -> tuple[str, list["Folder"]]:
        """The files' names in one string, which is a quarter of a list's size, and the folders."""
        try:
            with os.scandir(self.path) as found:
                entries = sorted((e.name, e.is_dir()) for e in found if not is_clutter(e.name))
        except OSError as error:
            raise DiscretaError(f"{self.path}: {error.strerror}") from error
        if (real := os.path.realpath(self.path)) in self._above:
            return "", []
        folders = [Folder(self.prefix + name, self._above | {real}) for name, d in entries if d]
        return "/".join(name for name, is_folder in entries if not is_folder), folders

    @cached_property
    def is_output(self) -> bool:
        """Whether Discreta wrote this folder: a run, or the report of an evaluation."""
        names = set(self._listing[0].split("/"))
        is_report = "report.html" in names and not names.isdisjoint(("metrics.json", "samples.png"))
        return is_report or "run.json" in names

    @property
    def all_subfolders(self) -> list["Folder"]:
        return self._listing[1]

    @cached_property
    def subfolders(self) -> list["Folder"]:
        return [folder for folder in self.all_subfolders if not folder.is_output]

    @cached_property
    def image_folders(self) -> list["Folder"]:
        """The subfolders that hold an image, at any depth."""
        return [folder for folder in self.subfolders if folder.has_images]

    @cached_property
    def has_images(self) -> bool:
        return bool(self.images() or self.image_folders)

    def files(self, suffixes: tuple[str, ...]) -> list[str]:
        names = self._listing[0]
        if not any(map(names.lower().__contains__, suffixes)):
            return []
        return [self.prefix + name for name in names.split("/") if name.lower().endswith(suffixes)]

    @cached_property
    def masks(self) -> set[str]:
        """The images that a trainer or an annotation tool keeps beside a picture of that name."""
        if not re.search("mask|condlabel", self._listing[0], re.IGNORECASE):
            return set()
        images = self.files(IMAGE_SUFFIXES)
        pictures, captioned = set(map(stem, images)), set(map(stem, self.files(CAPTION_SUFFIXES)))
        return {
            image
            for image in images
            if (match := _MASK.fullmatch(image.removeprefix(self.prefix)))
            and (match[1] in pictures or match[2].endswith("label"))
            and stem(image) not in captioned
        }

    def images(self) -> list[str]:
        return [image for image in self.files(IMAGE_SUFFIXES) if image not in self.masks]

    def tree(self) -> Iterator["Folder"]:
        """Yield this folder and all below it, each before those that it holds."""
        yield self
        for folder in self.subfolders:
            yield from folder.tree()

    def all_files(self, suffixes: tuple[str, ...]) -> list[str]:
        return [file for folder in self.tree() for file in folder.files(suffixes)]

    def all_images(self) -> Iterator[str]:
        """Yield the images at any depth, with files and folders in one order of their names."""
        folders = {folder.path: folder for folder in self.image_folders}
        for path in sorted([*self.images(), *folders]):
            yield from folders[path].all_images() if path in folders else [path]


def subfolders(folder: Path) -> list[Path]:
    return [Path(found.path) for found in Folder(folder).subfolders]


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
        files += sorted(folder.all_files(IMAGE_SUFFIXES), key=lambda file: Path(file).parts)
    return files
