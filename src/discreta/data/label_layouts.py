"""Recognising labelled data on disk: class folders, tables of file and label, or IDX."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from discreta.console import warn
from discreta.data.folders import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    by_split,
    files_in,
    has_images,
    subfolders,
    walk,
)
from discreta.data.idx import read_idx_splits
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.data.tables import TABLE_SUFFIXES, read_table
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike, existing

LABEL_COLUMNS = ("label", "class", "category", "target", "labels", "class_name")
LABEL_TABLES = ("labels", "metadata", "annotations")


def read_labelled(path: PathLike) -> dict[str, Labelled]:
    """Return the data at `path` by split: "train", "validation" or "test".

    Data without splits is all "train". Each split lists its own classes.
    """
    root = existing(path).resolve()
    if root.is_file():
        if root.suffix.lower() not in TABLE_SUFFIXES:
            raise DiscretaError(f"{path}: expected a folder, or a CSV file of file and label")
        return _from_table(root)
    if idx := read_idx_splits(root):
        return idx
    if "train" in (tables := by_split(files_in(root, TABLE_SUFFIXES))):
        return {split: _only(_from_table(table), table) for split, table in tables.items()}
    folders = by_split(subfolders(root))
    # "train" is also a class of vehicle: it is a split only with labels inside it.
    if _label_table(root) is None and "train" in folders and _has_labels(folders["train"]):
        if "test" in folders and not _has_labels(folders["test"]):
            warn(f"{folders.pop('test')} has no labelled images, and is left out")
        return {split: _only(_from_folder(folder), folder) for split, folder in folders.items()}
    if len(folders) > 1 and len(folders) == len(subfolders(root)) and not _label_table(root):
        raise _no_labels(folders.get("train", root))
    return _from_folder(root)


def _only(splits: dict[str, Labelled], source: Path) -> Labelled:
    if len(splits) > 1:
        raise DiscretaError(f"{source} is named as one split, but its split column holds several")
    return next(iter(splits.values()))


def _has_labels(folder: Path) -> bool:
    return _label_table(folder) is not None or any(map(has_images, subfolders(folder)))


def _no_labels(folder: Path) -> DiscretaError:
    found = "its images have no labels" if has_images(folder) else "no images found"
    return DiscretaError(
        f"{folder}: {found}. Put the images in one folder for each class, "
        "or list them in a labels.csv with the columns file and label"
    )


def _label_table(folder: Path) -> Path | None:
    """Return the table that labels this folder. Beside class folders, only its name tells."""
    tables = files_in(folder, TABLE_SUFFIXES)
    named = [table for table in tables if table.stem.lower() in LABEL_TABLES]
    if tables and not named and sum(map(has_images, subfolders(folder))) < 2:
        named = tables
    if len(named) > 1:
        raise DiscretaError(
            f"{folder}: {first_few([table.name for table in named])} could each hold the labels; "
            "give the path of the right one"
        )
    return named[0] if named else None


def _from_folder(folder: Path) -> dict[str, Labelled]:
    if table := _label_table(folder):
        return _from_table(table)
    counts: dict[str, int] = {}

    def paths() -> Iterator[str]:
        for class_folder in subfolders(folder):
            name = unicodedata.normalize("NFC", class_folder.name)
            if name in counts:
                raise DiscretaError(f"{folder}: two folders spell the class '{name}'; merge them")
            for path in walk(class_folder):
                counts[name] = counts.get(name, 0) + 1
                yield path

    images = FileImages(folder, paths())
    if not counts:
        raise _no_labels(folder)
    if loose := files_in(folder, IMAGE_SUFFIXES):
        warn(f"{len(loose):,} images outside any class folder are left out: {first_few(loose, 3)}")
    labels = np.repeat(np.arange(len(counts), dtype=np.int32), list(counts.values()))
    return {"train": Labelled.of(images, labels, list(counts))}


def _from_table(path: Path) -> dict[str, Labelled]:
    table = read_table(path)
    column = table.column(LABEL_COLUMNS, "label")
    entries: dict[str, tuple[str, str]] = {}
    for (line, row), file in zip(table.rows.items(), table.files(), strict=True):
        label = unicodedata.normalize("NFC", row.get(column, ""))
        split = SPLIT_NAMES.get(row.get("split", "train").lower())
        if not label:
            raise DiscretaError(f"{path}, line {line}: the label is empty")
        if split is None:
            raise DiscretaError(
                f"{path}, line {line}: the split {row['split']!r} is not train, val or test"
            )
        if entries.setdefault(file, (label, split)) != (label, split):
            raise DiscretaError(
                f"{path}, line {line}: {file} is listed before, with another label or split"
            )
    splits = {}
    for split in sorted({split for _, split in entries.values()}):
        files = sorted(file for file, (_, its_split) in entries.items() if its_split == split)
        names = [entries[file][0] for file in files]
        splits[split] = Labelled.from_names(FileImages(path.parent, files), names)
    return splits
