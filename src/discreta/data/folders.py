"""Finding the files that matter in a folder, among those that systems and tools leave."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from discreta.console import warn
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".gif", ".ppm", ".pgm", ".avif"),
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_UNREADABLE = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm")
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin"}


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            entries = [e for e in found if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise DiscretaError(f"{folder}: {error.strerror}") from error
    return sorted(entries, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    entries = _entries(folder)
    return [Path(e) for e in entries if e.name.lower().endswith(suffixes) and not e.is_dir()]


def walk(folder: PathLike, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> Iterator[str]:
    """Yield the files under `folder` in sorted order. Links are followed, but not in circles."""
    unreadable = []

    def visit(current: PathLike, above: frozenset[str]) -> Iterator[str]:
        real, entries = os.path.realpath(current), _entries(current)
        is_our_output = above and any(entry.name == "run.json" for entry in entries)
        if real in above or is_our_output:
            return
        for entry in entries:
            if entry.is_dir():
                yield from visit(entry.path, above | {real})
            elif entry.name.lower().endswith(suffixes):
                yield entry.path
            elif entry.name.lower().endswith(_UNREADABLE):
                unreadable.append(entry.path)

    yield from visit(folder, frozenset())
    if unreadable:
        warn(
            f"{len(unreadable):,} pictures such as {unreadable[0]} are left out, because their "
            "format cannot be read; convert them to JPEG or PNG"
        )


def has_images(folder: Path) -> bool:
    return next(walk(folder), None) is not None


def expand(paths: Iterable[PathLike]) -> list[str]:
    """Return the files as given, with each folder replaced by the images under it."""
    files = []
    for path in map(existing, paths):
        found = list(walk(path)) if path.is_dir() else [str(path)]
        if not found:
            raise DiscretaError(f"{path}: no images in this folder")
        files += found
    return files


def by_split(paths: Iterable[Path]) -> dict[str, Path]:
    """Return those of `paths` that are named after a split, by the split's usual name."""
    splits: dict[str, Path] = {}
    for path in paths:
        split = SPLIT_NAMES.get((path.name if path.is_dir() else path.stem).lower())
        if split in splits:
            raise DiscretaError(f"{splits[split]} and {path} are both the {split} split; keep one")
        if split:
            splits[split] = path
    return splits
