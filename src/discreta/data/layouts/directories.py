"""Layouts in which the names of folders say what the images are: splits and classes."""

import unicodedata
from collections.abc import Iterator

import numpy as np

from discreta.data.folders import Folder
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.data.layouts.doubts import leaves, refuse_doubtful_classes, refuse_masks, shared_level
from discreta.data.layouts.listings import candidates, table_of_split
from discreta.data.layouts.reader import Reading, Survey, gather, joined, splits_by_folder
from discreta.data.split_names import by_split, is_generic, split_in, splits_among
from discreta.data.targets import CAPTIONS, LABELS, Values
from discreta.errors import DiscretaError, first_few


def split_folders(folder: Folder, survey: Survey) -> Reading | None:
    """`train/`, `val/` and `test/`, each in any other layout."""
    inside = {sub.name: sub for sub in folder.subfolders if sub not in folder.mask_folders}
    named = {split: inside[name] for split, name in by_split(inside, folder.path).items()}
    is_all_splits = len(named) > 1 and all(sub in named.values() for sub in folder.image_folders)
    if "train" not in named and not (is_all_splits and survey.target is not CAPTIONS):
        return None
    parts: list[tuple[str, Reading]] = []
    for split, sub in named.items():
        part = survey.read(sub)
        # "train" is also a class of vehicle: it is a split only with labels inside it.
        if not parts and not part:
            return None
        if part := part or table_of_split(folder, split, survey):
            parts.append((split, part))
        else:
            _leave_out(sub, split, survey)
    survey.reasons[folder.path] = "outside the split folders"
    return joined(f"split folders of {parts[0][1].layout}", parts, folder.path)


def _leave_out(folder: Folder, split: str, survey: Survey) -> None:
    """Leave out a split that lacks what training has, unless that looks like an oversight."""
    noun, images = survey.target.noun, list(folder.all_images())
    if images and (folder.images() if survey.target is CAPTIONS else split == "validation"):
        faults = [f"{t}: {survey.reasons[t]}" for t in candidates(folder) if t in survey.reasons]
        advice = f"Give them {noun}s as the training images have, or move the folder away"
        raise DiscretaError(
            f"{folder.path}: {len(images):,} images have no {noun}: {first_few(images, 3)}. "
            + next(iter(faults), advice)
        )
    survey.reasons[folder.path] = f"the {split} split has no {noun}s"


def _says_nothing(inner: Folder, outer: Folder) -> bool:
    """Whether the name of a lone folder is no class, as in `test/images/` and `test/test/`."""
    split = split_in(inner.name)
    repeats_split = split is not None and split_in(outer.name) in (None, split)
    return inner.name == outer.name or is_generic(inner.name) or repeats_split


def inner_folder(folder: Folder, survey: Survey) -> Reading | None:
    """The one folder that an archive unpacks to, as in Kaggle's `seg_train/seg_train/`."""
    if len(folder.image_folders) != 1:
        return None
    (inner,) = folder.image_folders
    holds_splits = "train" in splits_among(sub.name for sub in inner.subfolders).values()
    holds_classes = _says_nothing(inner, folder) and len(inner.image_folders) > 1
    if not (holds_splits or holds_classes or candidates(inner)):
        return None
    if not candidates(inner):
        refuse_masks(folder, survey)
    survey.reasons[folder.path] = f"outside {inner.name}/"
    return survey.read(inner)


def class_folders(folder: Folder, survey: Survey) -> Reading | None:
    """`cat/` and `dog/`, with images at any depth in them."""
    refuse_masks(folder, survey)
    classes = folder.image_folders
    are_splits = len(classes) > 1 and len(splits_among(c.name for c in classes)) == len(classes)
    is_heap = len(classes) == 1 and (candidates(folder) or _says_nothing(classes[0], folder))
    if not classes or are_splits or is_heap:
        return None
    survey.reasons[folder.path] = "outside the class folders"
    survey.folder_names.update(unicodedata.normalize("NFC", sub.name) for sub in folder.tree())
    if survey.config.class_folders == "inner" and (reading := _inner_classes(folder)):
        return reading
    members: dict[str, list[tuple[str, Folder]]] = {}
    for split, name, sub in _split_and_class(classes):
        members.setdefault(split, []).append((unicodedata.normalize("NFC", name), sub))
    if survey.config.class_folders is None:
        names = {name for name, _ in members.get("train", ())}
        outer = [sub for sub in classes if unicodedata.normalize("NFC", sub.name) in names]
        refuse_doubtful_classes(folder, outer)
    return Reading("class folders", {k: _labelled(folder, v) for k, v in members.items()})


def _split_and_class(folders: list[Folder]) -> Iterator[tuple[str, str, Folder]]:
    """Yield each folder of one class and split. A split may be `cat/test/` or `test/cat/`."""
    names = {folder.name for folder in folders}
    for folder in folders:
        inside = {} if folder.images() else {sub.name: sub for sub in folder.image_folders}
        splits = splits_among(inside)
        if inside and inside.keys() <= names and (split := split_in(folder.name)):
            yield from ((split, name, sub) for name, sub in inside.items())
        elif "train" in splits.values() and len(splits) == len(inside):
            yield from ((splits[name], folder.name, sub) for name, sub in inside.items())
        else:
            yield "train", folder.name, folder


def _inner_classes(folder: Folder) -> Reading | None:
    """`site_a/cat/` and `site_b/cat/`, where the user has said that `cat` is the class."""
    level, _ = shared_level(folder.image_folders) or (0, [])
    named = splits_among(outer.name for outer in folder.image_folders)
    values: dict[str, Values] = {}
    splits: dict[str, str] = {}
    for outer in folder.image_folders:
        for leaf in leaves(outer, (), named.get(outer.name, "train")):
            if leaf.names:
                values |= dict.fromkeys(leaf.folder.images(), LABELS.clean(leaf.names[level]))
                splits |= dict.fromkeys(leaf.folder.images(), leaf.split)
    if not values:
        return None
    return Reading("inner class folders", gather(values, splits, folder.path, LABELS, folder.path))


def _labelled(root: Folder, members: list[tuple[str, Folder]]) -> Labelled:
    counts = [0] * len(members)

    def paths() -> Iterator[str]:
        for i, (_, folder) in enumerate(members):
            for path in folder.all_images():
                counts[i] += 1
                yield path

    images = FileImages(root.path, paths())
    index = {name: i for i, name in enumerate(dict.fromkeys(name for name, _ in members))}
    labels = np.array([index[name] for name, _ in members], dtype=np.int32)
    return Labelled.of(images, np.repeat(labels, counts), list(index))


def bare_pictures(folder: Folder, survey: Survey) -> Reading:
    """Every image but the masks, with the empty caption, in the split that its folder names."""
    values = dict.fromkeys(folder.all_images(), ("",))
    splits = splits_by_folder(values, folder.prefix, CAPTIONS)
    return Reading("pictures", gather(values, splits, folder.path, CAPTIONS, folder.path))
