"""Reading the data at a path, whatever its layout."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from discreta.console import warn
from discreta.data.accounting import unused_files
from discreta.data.captioned import Captioned
from discreta.data.config import DataSection
from discreta.data.folders import Folder, expand
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled, plain_label
from discreta.data.layouts import CAPTION_READERS, LABEL_READERS
from discreta.data.layouts.coco import from_coco
from discreta.data.layouts.emoji import from_font
from discreta.data.layouts.listings import from_table
from discreta.data.layouts.packed import FORMATS, from_shards
from discreta.data.layouts.reader import Reading, Survey, Unused
from discreta.data.layouts.refusals import no_captions, no_labels, refuse_unread_captions
from discreta.data.layouts.rows import row_values
from discreta.data.split_names import SPLITS, is_generic
from discreta.data.tables import TABLE_SUFFIXES, read_table
from discreta.data.targets import CAPTIONS, LABELS
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike, existing

_DEFAULTS = DataSection()


@dataclass(frozen=True)
class DataSet:
    """What a path holds, before any split is carved."""

    path: Path
    layout: str
    splits: dict[str, Any]
    """`Labelled` or `Captioned` images, by split. Data without splits is all "train"."""
    unused: list[Unused]

    @property
    def is_labelled(self) -> bool:
        return all(isinstance(split, Labelled) for split in self.splits.values())


def read_labelled(path: PathLike, config: DataSection = _DEFAULTS) -> DataSet:
    """Read images and their labels. Each split lists its own classes."""
    root = existing(path).resolve()
    folder, survey = _home(root), Survey(LABELS, LABEL_READERS, cache(read_table))
    if (reading := _read(root, folder, survey)) is None:
        raise no_labels(root, folder, survey)
    return _data_set(root, folder, reading, survey)


def read_captioned(path: PathLike, config: DataSection = _DEFAULTS) -> DataSet:
    """Read images and their captions or, if they have none, their labels."""
    root = existing(path).resolve()
    folder, survey = _home(root), Survey(CAPTIONS, CAPTION_READERS, cache(read_table))
    if reading := _read(root, folder, survey):
        return _data_set(root, folder, reading, survey)
    survey = Survey(LABELS, LABEL_READERS, survey.table)
    reading = _read(root, folder, survey)
    # The name of the only folder is no caption: more likely, the captions were forgotten.
    if not reading or (not reading.sources and sum(bool(f.images()) for f in folder.tree()) == 1):
        raise no_captions(root, folder, survey)
    data = _data_set(root, folder, reading, survey)
    refuse_unread_captions(folder, data.unused, survey)
    return data


def read_pictures(path: PathLike, config: DataSection = _DEFAULTS) -> DataSet:
    """Read images for a model that takes no text, each with the empty caption.

    Data with captions or labels keeps its splits. Any other folder is all for training.
    """
    try:
        data = read_captioned(path)
        found = {name: (split.images, split.rows) for name, split in data.splits.items()}
    except DiscretaError:
        if not (root := existing(path).resolve()).is_dir():
            raise
        data, files = DataSet(root, "pictures", {}, []), FileImages(root, expand([root]))
        found = {"train": (files, np.arange(len(files)))}
    splits = {name: Captioned(*split, [("",)] * len(split[1])) for name, split in found.items()}
    return replace(data, splits=splits)


def trainable(splits: Mapping[str, Any], source: object, is_classifier: bool) -> dict[str, Any]:
    """Return the splits with the classes of the training split, or say why they cannot train."""
    if "train" not in splits:
        raise DiscretaError(f"{source}: there is no training split, only {', '.join(splits)}")
    if not isinstance(train := splits["train"], Labelled):
        return dict(splits)
    if is_classifier and len(np.unique(train.labels)) < 2:
        raise DiscretaError(
            f"{source}: only one class, '{train.classes[train.labels[0]]}', and a classifier "
            "needs two or more. data.path is the folder that holds the class folders"
        )
    return {k: v.matched_to(train.classes, f"{source}: the {k} split") for k, v in splits.items()}


def _home(root: Path) -> Folder:
    """Return the folder under which the images are sought."""
    if root.is_dir():
        return Folder(root)
    folder = Folder(root.parent)
    return (
        Folder(root.parent.parent) if is_generic(folder.name) and not folder.has_images else folder
    )


def _read(root: Path, folder: Folder, survey: Survey) -> Reading | None:
    if root.is_dir():
        return survey.read(folder)
    file, suffix = str(root), root.suffix.lower()
    if suffix in FORMATS and (
        reading := from_shards({"train": [file]}, Folder(root.parent), survey)
    ):
        return reading
    if suffix == ".ttf" and survey.target is CAPTIONS:
        return from_font(root)
    if suffix == ".json" and survey.target is CAPTIONS:
        return from_coco(file, survey)
    if file.lower().endswith(TABLE_SUFFIXES) and row_values(survey.table(file), survey.target):
        return from_table(file, folder, survey)
    return None


def _data_set(root: Path, folder: Folder, reading: Reading, survey: Survey) -> DataSet:
    splits = {name: reading.splits[name] for name in SPLITS if name in reading.splits}
    if survey.target is LABELS:
        splits = _with_one_spelling(splits, root)
    unused = unused_files(folder, reading, survey) if root.is_dir() else []
    return DataSet(root, reading.layout, splits, [*unused, *reading.dropped])


def _with_one_spelling(splits: dict[str, Labelled], root: Path) -> dict[str, Labelled]:
    """Merge labels that differ in white space or Unicode form. A lone spelling stays as it is."""
    spellings, cases = defaultdict(set), defaultdict(set)
    for name in (name for split in splits.values() for name in split.classes):
        spellings[plain_label(name)].add(name)
        cases[plain_label(name).casefold()].add(plain_label(name))
    if alike := [" and ".join(map(repr, sorted(v))) for v in cases.values() if len(v) > 1]:
        warn(f"{root}: labels that differ in letter case alone are kept apart: {first_few(alike)}")
    names = {name: plain for plain, found in spellings.items() if len(found) > 1 for name in found}
    return {key: split.renamed(names) for key, split in splits.items()}
