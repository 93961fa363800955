"""Reading the data at a path, whatever its layout."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from discreta.data.accounting import unused_files
from discreta.data.captioned import Captioned
from discreta.data.checks import refuse_long_captions, refuse_several_labels, refuse_stacks
from discreta.data.config import DataSection
from discreta.data.folders import Folder, expand
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.data.layouts import CAPTION_READERS, LABEL_READERS
from discreta.data.layouts.archives import FORMATS, from_shards
from discreta.data.layouts.coco import from_coco
from discreta.data.layouts.directories import bare_pictures
from discreta.data.layouts.emoji import from_font, refuse_absent_font
from discreta.data.layouts.list_files import LIST_SUFFIXES
from discreta.data.layouts.listings import from_table
from discreta.data.layouts.reader import Reading, Survey, Unused
from discreta.data.layouts.refusals import no_captions, no_labels, refuse_unread_captions
from discreta.data.layouts.rows import row_values
from discreta.data.layouts.split_lists import with_lists
from discreta.data.spellings import merged_spellings
from discreta.data.split_names import SPLITS, is_generic
from discreta.data.tables import TABLE_SUFFIXES, read_table
from discreta.data.targets import CAPTIONS, LABELS
from discreta.errors import DiscretaError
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
    merged: dict[str, list[str]] = field(default_factory=dict)
    """The other spellings of each class that has some."""

    @property
    def is_labelled(self) -> bool:
        return all(isinstance(split, Labelled) for split in self.splits.values())


def read_labelled(path: PathLike, config: DataSection = _DEFAULTS) -> DataSet:
    """Read images and their labels. Each split lists its own classes."""
    with _reading(path) as root:
        folder = _home(root, config)
        survey = Survey(LABELS, LABEL_READERS, cache(read_table), config)
        if (reading := _read(root, folder, survey)) is None:
            raise no_labels(root, folder, survey)
        return _data_set(root, folder, reading, survey)


def read_captioned(path: PathLike, config: DataSection = _DEFAULTS) -> DataSet:
    """Read images and their captions or, if they have none, their labels."""
    with _reading(path) as root:
        folder = _home(root, config)
        survey = Survey(CAPTIONS, CAPTION_READERS, cache(read_table), config)
        if reading := _read(root, folder, survey):
            return _data_set(root, folder, reading, survey)
        survey = Survey(LABELS, LABEL_READERS, survey.table, config)
        reading = _read(root, folder, survey)
        # The name of the only folder is no caption: more likely, the captions were forgotten.
        is_one_folder = sum(bool(sub.images()) for sub in folder.tree(with_masks=False)) == 1
        if not reading or (not reading.sources and is_one_folder):
            raise no_captions(root, folder, survey)
        data = _data_set(root, folder, reading, survey)
        refuse_unread_captions(folder, data.unused, survey)
        return data


def read_pictures(path: PathLike, config: DataSection = _DEFAULTS) -> DataSet:
    """Read images in any layout for a model that takes no text, each with the empty caption."""
    config = config.model_copy(update={"verbatim_labels": True, "class_folders": "outer"})
    try:
        data = read_captioned(path, config)
    except DiscretaError:
        if not Path(path).expanduser().is_dir():
            raise
        data = _bare_pictures(data_root(path), config)
    splits = {
        name: Captioned(split.images, split.rows, [("",)] * len(split))
        for name, split in data.splits.items()
    }
    return replace(data, splits=splits)


def _bare_pictures(root: Path, config: DataSection) -> DataSet:
    if config.legacy_layouts:  # every file trains, in the order of `expand`
        files = FileImages(root, expand([root]))
        files.decoding = config.decoding
        return DataSet(root, "pictures", {"train": CAPTIONS.combine(files, [])}, [])
    folder = _home(root, config)
    survey = Survey(CAPTIONS, [bare_pictures], cache(read_table), config)
    reading = with_lists(folder, survey)
    assert reading
    return _data_set(root, folder, reading, survey)


def trainable(splits: Mapping[str, Any], source: object, is_classifier: bool) -> dict[str, Any]:
    """Return the splits with the classes of the training split, or say why they cannot train."""
    if "train" not in splits:
        raise DiscretaError(f"{source}: there is no training split, only {', '.join(splits)}")
    if not isinstance(train := splits["train"], Labelled):
        for split in splits.values():
            refuse_long_captions(split)
        return dict(splits)
    if is_classifier and len(np.unique(train.labels)) < 2:
        raise DiscretaError(
            f"{source}: only one class, '{train.classes[train.labels[0]]}', and a classifier "
            "needs two or more. data.path is the folder that holds the class folders"
        )
    return {k: v.matched_to(train.classes, f"{source}: the {k} split") for k, v in splits.items()}


def data_root(path: PathLike) -> Path:
    """Return the path of some data in full, or say why nothing is there."""
    refuse_absent_font(str(path))
    if (given := Path(path).expanduser()).is_symlink() and not given.exists():
        raise DiscretaError(f"{path}: a broken link to {given.readlink()}")
    return existing(path).resolve()


@contextmanager
def _reading(path: PathLike) -> Iterator[Path]:
    """Yield the path in full, and name it if memory runs out."""
    try:
        yield data_root(path)
    except MemoryError:
        raise DiscretaError(
            f"{path}: not enough memory to read this data; free some, or give a part of it"
        ) from None


def _home(root: Path, config: DataSection) -> Folder:
    """Return the folder under which the images are sought."""
    is_data = not config.legacy_layouts
    if root.is_dir():
        return Folder(root, is_data)
    folder = Folder(root.parent, is_data)
    if _is_list(root) and not folder.has_images:  # as in meta/ or ImageSets/Main/
        above = (Folder(parent, is_data) for parent in root.parents[1:3])
        return next((parent for parent in above if parent.has_images), folder)
    # A list in `annotations/` may lie beside masks, which are not the images.
    if is_generic(folder.name) and not (folder.images() if _is_list(root) else folder.has_images):
        return Folder(root.parent.parent, is_data)
    return folder


def _is_list(root: Path) -> bool:
    return root.suffix.lower() in LIST_SUFFIXES and not root.name.lower().endswith(TABLE_SUFFIXES)


def _read(root: Path, folder: Folder, survey: Survey) -> Reading | None:
    if root.is_dir():
        return with_lists(folder, survey)
    if _is_list(root):
        return with_lists(folder, survey, given=str(root))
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
    merged: dict[str, list[str]] = {}
    for split in splits.values():
        split.images.decoding = survey.config.decoding
        refuse_stacks(split.images)
    if survey.target is LABELS:
        classes = {name for split in splits.values() for name in split.classes}
        verbatim = survey.config.verbatim_labels or classes <= survey.numbered
        if not verbatim:
            refuse_several_labels(splits.values(), survey.folder_names)
        splits, merged = _with_one_spelling(splits, verbatim, root)
    unused = unused_files(folder, reading, survey) if root.is_dir() else []
    rows = [row for source in reading.sources for row in survey.dropped.get(source, ())]
    return DataSet(root, reading.layout, splits, [*unused, *reading.dropped, *rows], merged)


def _with_one_spelling(
    splits: dict[str, Labelled], verbatim: bool, root: Path
) -> tuple[dict[str, Labelled], dict[str, list[str]]]:
    """Return the splits with one name for each class, and the other spellings of each name."""
    counts: Counter[str] = Counter()
    for split in splits.values():
        sizes = np.bincount(split.labels, minlength=len(split.classes))
        counts.update(dict(zip(split.classes, sizes.tolist(), strict=True)))
    names = merged_spellings(counts, verbatim, root)
    merged: dict[str, list[str]] = {}
    for spelling, name in names.items():
        if spelling != name:
            merged.setdefault(name, []).append(spelling)
    splits = {key: split.renamed(names) for key, split in splits.items()}
    if merged and not verbatim:  # in the order that clean labels would have
        splits = {key: own.matched_to(sorted(own.classes), key) for key, own in splits.items()}
    return splits, merged
