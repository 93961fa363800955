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

from discreta.console import progress
from discreta.data.decoding import (
    DEFAULT_DECODING,
    Decoding,
    Encoded,
    read_image,
    to_image,
    upright_size,
)
from discreta.data.depth import PixelRange
from discreta.errors import DiscretaError
from discreta.files import PathLike
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.startup import granted_cores

T = TypeVar("T")
_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class Images(Protocol):
    pixel_range: PixelRange | None = None
    """Black and white in the images of more than 8 bits. Without it, their usual range."""
    decoding: Decoding = DEFAULT_DECODING

    def __len__(self) -> int: ...

    def load(self, index: int) -> Image.Image: ...

    def size(self, index: int) -> tuple[int, int]:
        """Return (width, height)."""
        return self.load(index).size

    def preview(self, index: int, at_least: int) -> Image.Image:
        """Return the image, alike at every call. If that is faster, a large one comes smaller."""
        return self.load(index)

    def name(self, index: int) -> str:
        return f"item {index}"

    def identity(self, index: int) -> bytes:
        """Return what fingerprints without content know the image by. It stays when data moves."""
        return self.stamp(index)

    def stamp(self, index: int) -> bytes:
        """Return bytes that change whenever the image does."""
        return hashlib.sha256(self.load(index).tobytes()).digest()


class FileImages(Images):
    """Files under `root`. Their names share one buffer, which forked workers never copy."""

    def __init__(self, root: PathLike, paths: Iterable[str] = ()) -> None:
        self.root = f"{root}".removesuffix(os.sep) + os.sep
        self._names, self._ends = bytearray(), array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        self._names += path.removeprefix(self.root).encode(*_FILE_NAMES)
        self._ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _relative(self, index: int) -> bytes:
        return bytes(self._names[self._ends[index] : self._ends[index + 1]])

    def path(self, index: int) -> str:
        name = self._names[self._ends[index] : self._ends[index + 1]].decode(*_FILE_NAMES)
        return name if name[0] == os.sep else self.root + name

    def paths(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    def encoded(self, index: int) -> Encoded:
        return self.path(index)

    def load(self, index: int) -> Image.Image:
        return read_image(self.encoded(index), self.pixel_range, self.decoding)

    def preview(self, index: int, at_least: int) -> Image.Image:
        return read_image(self.encoded(index), self.pixel_range, self.decoding, at_least)

    def name(self, index: int) -> str:
        return self.path(index)

    def size(self, index: int) -> tuple[int, int]:
        return upright_size(self.encoded(index), self.decoding)

    def identity(self, index: int) -> bytes:
        return b"%s %d" % (self._relative(index), self.status(index).st_size)

    def stamp(self, index: int) -> bytes:
        status = self.status(index)
        facts = self._relative(index), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        stamp = b"%s %d %d %d" % facts
        if self.decoding != Decoding(is_legacy=True):  # which stored caches do not name
            stamp += b" %r %r" % self.decoding
        return stamp + b" %r %r" % self.pixel_range if self.pixel_range else stamp

    def file(self, index: int) -> str:
        """Return the file on disk that holds the image."""
        return self.path(index)

    def status(self, index: int) -> os.stat_result:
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

    def size(self, index: int) -> tuple[int, int]:
        return self.pixels.shape[2], self.pixels.shape[1]

    def stamp(self, index: int) -> bytes:
        return self.pixels[index].tobytes()


class DatasetImages(Images):
    """The images of a torch `Dataset` of (image, target) pairs."""

    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "__len__") or not len(dataset):
            raise DiscretaError("a data set must have a length, and at least one item")
        if not isinstance(dataset[0], tuple | list) or len(dataset[0]) != 2:
            raise DiscretaError("a data set's items must be (image, label or caption) pairs")
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, index: int) -> Image.Image:
        return to_image(self.dataset[int(index)][0], self.pixel_range, self.decoding)

    def preview(self, index: int, at_least: int) -> Image.Image:
        with borrowed_generators():  # a random transform then draws the same each time
            seed_globals(0, Stream.AUGMENTATION, int(index))
            return self.load(index)

    def identity(self, index: int) -> bytes:
        return b"%d" % index

    def stamp(self, index: int) -> bytes:
        return hashlib.sha256(self.preview(index, 0).tobytes()).digest()

    def targets(self) -> list[Any]:
        return [self.dataset[i][1] for i in progress(range(len(self)), "reading the data set")]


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


def typical_side(
    images: Images, rows: np.ndarray, side: Callable[[tuple[int, int]], int] = min
) -> int:
    """Return the median `side`, by default the shorter one, of a few images spread over `rows`."""
    picked = rows[:: max(1, len(rows) // 64)]
    return int(np.median([side(images.size(int(row))) for row in picked]))
