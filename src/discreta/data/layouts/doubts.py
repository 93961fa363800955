"""Folders that look like classes and may be something else: masks, sites or splits."""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from discreta.data.folders import Folder
from discreta.data.layouts.reader import Survey
from discreta.data.masks import FEW_FOLDERS, are_masks
from discreta.data.spellings import label_key
from discreta.data.split_names import is_generic, is_usual, split_in, splits_among
from discreta.errors import DiscretaError, first_few


class Leaf(NamedTuple):
    """A folder that holds images itself, below one that may be a class."""

    folder: Folder
    names: tuple[str, ...]
    """Of the folders down to it, without those that are splits or are called `images`."""
    split: str


def leaves(folder: Folder, names: tuple[str, ...] = (), split: str = "train") -> Iterator[Leaf]:
    splits = splits_among(sub.name for sub in folder.image_folders)
    if len(splits) < len(folder.image_folders) and not any(
        map(is_usual, splits.keys() - {"train"})
    ):
        splits = {}  # "train" is also a class of vehicle
    for sub in folder.image_folders:
        is_name = sub.name not in splits and not is_generic(sub.name)
        leaf = Leaf(sub, (*names, sub.name) if is_name else names, splits.get(sub.name, split))
        if sub.images():
            yield leaf
        yield from leaves(*leaf)


def shared_level(folders: list[Folder]) -> tuple[int, list[str]] | None:
    """Return the level at which most of these folders hold the same names, and those names."""
    nested = [folder for folder in folders if folder.image_folders]
    if 2 * len(nested) <= len(folders) or len(nested) < 2:
        return None
    inside = [[leaf.names for leaf in leaves(folder) if leaf.names] for folder in nested]
    is_bare = not any(folder.images() for folder in nested)
    for level in (0, -1):
        held = [{label_key(names[level]): names[level] for names in own} for own in inside]
        counts = Counter(key for own in held for key in own)
        shared = {key: name for own in held for key, name in own.items() if counts[key] > 1}
        sharing = sum(not shared.keys().isdisjoint(own) for own in held)
        if 2 * sharing > len(folders) and (len(shared) > 1 or (is_bare and len(counts) > 1)):
            return level, sorted(shared.values())
    return None


def _is_index(folders: list[Folder]) -> bool:
    """Whether the folders are initials, as in Places' `a/abbey` and `b/bakery`."""
    return len(folders) > 1 and all(
        len(folder.name) == 1
        and folder.name.isalpha()
        and not folder.images()
        and all(sub.name.startswith(folder.name) for sub in folder.image_folders)
        for folder in folders
    )


def refuse_doubtful_classes(folder: Folder, classes: list[Folder]) -> None:
    """Raise unless `classes`, the subfolders that are no splits, can only be the classes."""
    names = [sub.name for sub in classes]
    if (shared := shared_level(classes)) or _is_index(classes):
        inner = shared[1] if shared else [s.name for c in classes for s in c.image_folders]
        raise DiscretaError(
            f"{folder.path}: {first_few(names)} hold {'the same' if shared else 'further'} "
            f"folders, {first_few(inner)}. If the classes are {first_few(inner, 2)}, set "
            f"data.class_folders=inner; if they are {first_few(names, 2)}, set "
            "data.class_folders=outer. If the outer folders are splits, name them train, val, test"
        )
    if len(splits := splits_among(names)) > 1:
        raise DiscretaError(
            f"{folder.path}: if {first_few(list(splits))} are splits, their images need labels; "
            f"if {first_few(names)} are all classes, set data.class_folders=outer"
        )


def refuse_masks(folder: Folder, survey: Survey) -> None:
    """Raise if the folders are pictures and their masks, unless the user calls them classes."""
    if survey.config.class_folders is None and (found := _with_masks(folder)):
        pictures, masks = found
        raise DiscretaError(
            f"{masks.path}: these seem to be segmentation masks of the images in "
            f"{pictures.name}/, and neither folder is a class. Give each image a label or a "
            "caption, or give the path of the folder that holds the classes. If its folders are "
            "classes after all, set data.class_folders=outer"
        )


def _with_masks(folder: Folder) -> tuple[Folder, Folder] | None:
    if folder.mask_folders:
        return folder.image_folders[0], folder.mask_folders[0]
    if len(folder.image_folders) > FEW_FOLDERS:
        return None
    for pictures, masks in permutations(folder.image_folders, 2):
        if are_masks(masks.name, masks.all_images(), pictures.name, pictures.all_images()):
            return pictures, masks
    # A class may keep masks beside its images, but `VOC2007` and `VOC2012` are no classes.
    for sub in folder.image_folders:
        is_voc = any("segmentation" in masks.name.lower() for masks in sub.mask_folders)
        is_wrapper = len(folder.image_folders) == 1 or split_in(sub.name)
        if (is_voc or is_wrapper) and (found := _with_masks(sub)):
            return found
    return None
