"""What a Python `Dataset` keeps in its attributes: arrays, images and the paths of files."""

import os
from collections.abc import Iterator, Sized
from types import ModuleType

import numpy as np
from PIL import Image

from discreta.data.folders import IMAGE_SUFFIXES

_DEEPEST = 8  # enough for a list of pairs in a Subset of a ConcatDataset

Holding = np.ndarray | str | int | float


def holdings(dataset: object) -> Iterator[Holding]:
    """Yield the arrays of a data set, and the values in its lists, also of those that it wraps."""
    return _within(dataset, _DEEPEST, set())


def is_image_path(value: Holding) -> bool:
    return isinstance(value, str) and os.path.splitext(value)[1].lower() in IMAGE_SUFFIXES  # noqa: PTH122


def _within(value: object, depth: int, seen: set[int]) -> Iterator[Holding]:
    if isinstance(value, str | int | float):
        yield value
    elif isinstance(value, os.PathLike):
        yield os.fsdecode(value)
    elif hasattr(value, "detach"):
        yield value.detach().cpu().contiguous().numpy(force=True)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        yield from _within(value.tolist(), depth, seen)
    elif isinstance(value, np.ndarray | np.generic | Image.Image):
        yield np.asarray(value)
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _within(item, depth - 1, seen)
    elif depth and _is_collection(value) and id(value) not in seen:
        seen.add(id(value))
        for item in getattr(value, "__dict__", {}).values():
            if not _is_setting(item, value):
                yield from _within(item, depth - 1, seen)


def _is_collection(value: object) -> bool:
    is_code = isinstance(value, type | ModuleType)
    return not is_code and isinstance(value, Sized) and hasattr(value, "__getitem__")


def _is_setting(item: object, owner: Sized) -> bool:
    """Return whether an attribute is no data, but a counter, a mean or the last image shown."""
    if hasattr(item, "shape"):
        return not item.shape or item.shape[0] < len(owner)
    return not _is_collection(item) or isinstance(item, str)
