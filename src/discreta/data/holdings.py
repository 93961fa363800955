"""What a Python `Dataset` keeps in its attributes: arrays, images and the paths of files."""

import hashlib
import os
from collections.abc import Iterator, Sized
from contextlib import suppress
from types import ModuleType

import numpy as np
from PIL import Image

from discreta.data.folders import IMAGE_SUFFIXES
from discreta.data.images import FileImages

_DEEPEST = 8  # enough for a list of pairs in a Subset of a ConcatDataset


class Holdings:
    """The arrays of a data set and the values in its lists, also of those that it wraps."""

    def __init__(self, dataset: Sized) -> None:
        self._seen: set[int] = set()
        self._values = list(self._within(dataset, len(dataset), _DEEPEST))

    def files(self) -> FileImages:
        """Return the image files that it names."""
        suffixes = tuple(IMAGE_SUFFIXES)
        texts = (value for value in self._values if isinstance(value, str))
        paths = filter(os.path.isfile, (text for text in texts if text.lower().endswith(suffixes)))
        return FileImages(os.sep, dict.fromkeys(map(os.path.abspath, paths)))

    def digest(self, pixels_only: bool = False) -> bytes:
        digest = hashlib.sha256()
        for value in self._values:
            if isinstance(value, Image.Image):
                digest.update(value.tobytes())
            elif isinstance(value, np.ndarray):
                if value.ndim > 1 or not pixels_only:
                    digest.update(np.ascontiguousarray(value).view(np.uint8).data)
            elif not pixels_only:
                digest.update(f"{value!a} ".encode())
        return digest.digest()

    def _within(self, value: object, length: int, depth: int) -> Iterator[object]:
        if isinstance(value, str | int | float | np.generic | Image.Image):
            yield value
        elif isinstance(value, os.PathLike):
            yield os.fsdecode(value)
        elif isinstance(value, np.ndarray):
            yield from value.ravel().tolist() if value.dtype.kind in "OU" else [value]
        elif hasattr(value, "is_floating_point"):  # a tensor; reading data does without torch
            with suppress(TypeError):  # NumPy lacks its type
                yield value.numpy(force=True)  # type: ignore[attr-defined]
        elif depth and isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._within(item, length, depth - 1)
        elif depth and _is_collection(value):
            with suppress(TypeError):  # as a sparse matrix says
                length = len(value)  # type: ignore[arg-type]
            for item in getattr(value, "__dict__", {}).values():
                if _is_data(item, length) and id(item) not in self._seen:
                    self._seen.add(id(item))
                    yield from self._within(item, length, depth - 1)


def _is_collection(value: object) -> bool:
    is_other = isinstance(value, str | type | ModuleType)
    return not is_other and isinstance(value, Sized) and hasattr(value, "__getitem__")


def _is_data(attribute: object, length: int) -> bool:
    """Return whether an attribute is more than a counter, a mean or the last image shown."""
    if isinstance(shape := getattr(attribute, "shape", None), tuple):
        return bool(shape) and shape[0] >= length
    return _is_collection(attribute)
