"""From files with their labels or captions to splits, for the layouts that list images."""

from collections.abc import Mapping
from typing import Any

from discreta.data.images import FileImages
from discreta.data.split_names import splits_of_folders
from discreta.data.targets import LABELS, Target, Values
from discreta.errors import DiscretaError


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
