"""Collections of images that are decoded on demand: in files, in an array or in a `Dataset`."""

import hashlib
import os
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np
from PIL import Image

from discreta.console import note, progress
from discreta.data.decoding import Encoded, check_image, read_image, to_image, upright_size
from discreta.data.depth import PixelRange
from discreta.errors import DiscretaError
from discreta.files import PathLike
from discreta.startup import granted_cores

T = TypeVar("T")
_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class Images(Protocol):
    pixel_range: PixelRange | None = None
    """Black and white in the images of more than 8 bits. Without it, their usual range."""

    def __len__(self) -> int: ...

    def load(self, index: int) -> Image.Image: ...

    def size(self, index: int) -> tuple[int, int]:
        """Return (width, height)."""
        return self.load(index).size

    def identity(self, index: int) -> bytes:
        """Return bytes that tell this image from others, and stay when the data set is moved."""
        return self.stamp(index)

    def stamp(self, index: int) -> bytes:
        """Return bytes that change whenever the image does."""
        return hashlib.sha256(self.load(index).tobytes()).digest()


class FileImages(Images):
    """Files under `root`. Their names share one buffer, which forked workers never copy."""

    def __init__(self, root: PathLike, paths: Iterable[str] = ()) -> None:
        self._root = f"{root}".removesuffix(os.sep) + os.sep
        self._names, self._ends = bytearray(), array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        self._names += path.removeprefix(self._root).encode(*_FILE_NAMES)
        self._ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _name(self, index: int) -> bytes:
        return bytes(self._names[self._ends[index] : self._ends[index + 1]])

    def path(self, index: int) -> str:
        name = self._names[self._ends[index] : self._ends[index + 1]].decode(*_FILE_NAMES)
        return name if name[0] == os.sep else self._root + name

    def paths(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    def encoded(self, index: int) -> Encoded:
        return self.path(index)

    def load(self, index: int) -> Image.Image:
        return read_image(self.encoded(index), self.pixel_range)

    def size(self, index: int) -> tuple[int, int]:
        return upright_size(self.encoded(index))

    def identity(self, index: int) -> bytes:
        return b"%s %d" % (self._name(index), self._status(index).st_size)

    def stamp(self, index: int) -> bytes:
        status = self._status(index)
        stamp = b"%s %d %d" % (self.identity(index), status.st_mtime_ns, status.st_ctime_ns)
        return stamp + b" %r %r" % self.pixel_range if self.pixel_range else stamp

    def file(self, index: int) -> str:
        """Return the file on disk that holds the image."""
        return self.path(index)

    def _status(self, index: int) -> os.stat_result:
        try:
            return os.stat(self.file(index))  # noqa: PTH116
        except OSError as error:
            raise DiscretaError(f"{self.file(index)}: {error.strerror}") from error


class ArrayImages(Images):
    """A uint8 array [N, H, W] or [N, H, W, 3]."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def load(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index]).convert("RGB")

    def stamp(self, index: int) -> bytes:
        return self.pixels[index].tobytes()


class DatasetImages(Images):
    """The images of a torch `Dataset` of (image, target) pairs."""

    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "__len__") or not len(dataset):
            raise DiscretaError("a data set must have a length, and at least one item")
        if not isinstance(dataset[0], tuple | list) or len(dataset[0]) != 2:
            raise DiscretaError("a data set's items must be (image, label or caption) pairs")
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def load(self, index: int) -> Image.Image:
        return to_image(self._dataset[int(index)][0], self.pixel_range)

    def identity(self, index: int) -> bytes:
        return b"%d" % index  # the pixels may come from a random transform

    def targets(self) -> list[Any]:
        return [self._dataset[i][1] for i in progress(range(len(self)), "reading the data set")]


def scan(function: Callable[[int], T], rows: np.ndarray, description: str) -> Iterator[T]:
    """Yield `function(row)` for each row, from threads that hide the latency of a slow disk."""
    threads, chunk = min(16, granted_cores()), 128

    def run(start: int) -> list[T]:
        return [function(int(row)) for row in rows[start : start + chunk]]

    with ThreadPoolExecutor(threads) as pool, progress(None, description, total=len(rows)) as bar:
        for first in range(0, len(rows), threads * chunk):
            for results in pool.map(run, range(first, first + threads * chunk, chunk)):
                bar.update(len(results))
                yield from results


def readable(images: Images, rows: np.ndarray, skip_damaged: bool) -> np.ndarray:
    """Return a mask of the sound images among `rows`; raise for others unless told to skip.

    Skipping decodes every file in full, so that none can fail later in training.
    """
    if not isinstance(images, FileImages):
        return np.ones(len(rows), dtype=bool)
    check = read_image if skip_damaged else check_image

    def problem(row: int) -> str | None:
        try:
            check(images.encoded(row))
        except DiscretaError as error:
            return str(error)
        return None

    problems = {i: text for i, text in enumerate(scan(problem, rows, "checking images")) if text}
    summary = f"{len(problems):,} of {len(rows):,} images"
    listed = "".join(f"\n  {text}" for text in list(problems.values())[:10])
    if problems and (not skip_damaged or len(problems) == len(rows)):
        advice = "" if skip_damaged else "\nRemove them, or set data.skip_damaged=true."
        raise DiscretaError(f"{summary} cannot be read:{listed}{advice}")
    if problems:
        note(f"skipped {summary}, which cannot be read:{listed}")
    mask = np.ones(len(rows), dtype=bool)
    mask[list(problems)] = False
    return mask


def typical_side(images: Images, rows: np.ndarray) -> int:
    """Return the median shorter side of a few images, spread over `rows`."""
    picked = rows[:: max(1, len(rows) // 64)]
    return int(np.median([min(images.size(int(row))) for row in picked]))
