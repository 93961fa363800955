"""What a collection's images hold, from one pass: a digest, a sketch, and whether each is sound."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np
from PIL import Image

from discreta.console import note, progress
from discreta.data.decoding import Held, read_image
from discreta.data.holdings import Holdings
from discreta.data.images import DatasetImages, FileImages, Images, scan
from discreta.data.likeness import SKETCH_BYTES, SKETCHED_FROM, sketch
from discreta.data.remembering import Memory
from discreta.data.tiff import PageError
from discreta.errors import DiscretaError

_ROWS_A_FILE = 2**15  # of the cache; an interruption loses no more
_PROBES = 256  # loads that show whether a data set repeats itself


@dataclass(frozen=True)
class Content:
    digests: np.ndarray
    """uint64 [N], of a file's bytes or of an item's pixels."""
    sketches: Callable[[], np.ndarray]
    """Returns uint8 [N, SKETCH_BYTES]. A resume never asks for them."""
    problems: dict[int, str] = field(default_factory=dict)
    """Why each damaged image cannot be read, by row."""
    repeats: bool = True
    """False for a `Dataset` that gives other pixels each time, whatever the seed."""

    def readable(self, rows: np.ndarray, skip_damaged: bool) -> np.ndarray:
        """Return a mask of the sound images among `rows`; raise for others unless told to skip."""
        damaged = np.isin(rows, list(self.problems))
        if not damaged.any():
            return ~damaged
        summary = f"{damaged.sum():,} of {len(rows):,} images"
        listed = "".join(f"\n  {self.problems[row]}" for row in rows[damaged][:10])
        if not skip_damaged or damaged.all():
            advice = "" if skip_damaged else "\nRemove them, or set data.skip_damaged=true."
            raise DiscretaError(f"{summary} cannot be read:{listed}{advice}")
        note(f"skipped {summary}, which cannot be read:{listed}")
        return ~damaged


_KNOWN: WeakKeyDictionary[Images, Content] = WeakKeyDictionary()


def content_of(images: Images, cache_dir: str | None = None) -> Content:
    """Return the content of every image. Only the first call for a collection does any work."""
    if images not in _KNOWN:
        borrowed = proxy(images)  # or the content would keep its own key alive
        if isinstance(images, FileImages):
            _KNOWN[images] = _of_files(borrowed, cache_dir)
        elif isinstance(images, DatasetImages):
            _KNOWN[images] = _of_dataset(borrowed, cache_dir)
        else:
            _KNOWN[images] = _of_array(borrowed)
    return _KNOWN[images]


def joined_fingerprint(by_name: str, by_content: str) -> str:
    return f"{by_name[:16]}:{by_content[:16]}"


def same_data(stored: str | None, fingerprint: str) -> bool:
    """Return whether a stored fingerprint, of one split or of several, is that of this data.

    Content decides. Version 0.1 stored the part before each colon alone, which is a digest of
    the files' names and sizes, so those decide for its runs and models.
    """
    if stored is None:
        return False
    part = -1 if ":" in stored else 0
    before, now = ([s.split(":")[part] for s in text.split("-")] for text in (stored, fingerprint))
    return before == now


class _Reading(NamedTuple):
    digest: int
    sketch: np.ndarray | None
    problem: str | None = None
    is_settled: bool = True
    """Whether any later change of the image will change its key."""


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _digests(contents: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(_digest, contents), "<u8")


def _pixels(picture: Image.Image) -> bytes:
    return b"%d %d " % picture.size + picture.tobytes()


def _of_array(images: Images) -> Content:
    def sketches() -> np.ndarray:
        return np.stack([sketch(images.load(row)) for row in rows])

    rows = range(len(images))
    return Content(_digests(map(images.stamp, rows)), cache(sketches))


def _of_files(images: FileImages, cache_dir: str | None) -> Content:
    def key(row: int) -> bytes:
        is_packed = images.file(row) != images.path(row)  # names may repeat inside a shard
        return images.stamp(row) + (b" %d" % row if is_packed else b"")

    def read(rows: np.ndarray) -> Iterator[_Reading]:
        return scan(partial(_read_file, images), rows, "reading images")

    if not len(images):
        return _remembered(None, np.arange(0), read)
    keys = _digests(scan(key, np.arange(len(images)), "checking images"))
    return _remembered(Memory(cache_dir, ascii(images.root).encode()), keys, read)


def _read_file(images: FileImages, row: int) -> _Reading:
    # A file's time is coarse, so a second write soon after the first might not change it.
    changed = images.status(row).st_ctime_ns
    is_settled = abs(time.time_ns() - changed) > (2e7 if changed % 10**7 else 2e9)
    content = b""
    try:
        if not isinstance(source := images.encoded(row), Held):
            source = Held(str(source), Path(source).read_bytes())
        content = source.content
        picture = read_image(source, images.pixel_range, images.decoding, SKETCHED_FROM)
    except PageError:
        raise
    except OSError as error:
        return _Reading(0, None, f"{images.path(row)}: cannot read the image: {error.strerror}")
    except DiscretaError as error:
        return _Reading(_digest(content), None, str(error))
    return _Reading(_digest(content), sketch(picture), is_settled=is_settled)


def _of_dataset(images: DatasetImages, cache_dir: str | None) -> Content:
    """A data set has no times of change, so it is remembered only if it lists its files."""

    def probe() -> bytes:
        rows = np.linspace(0, len(images) - 1, min(_PROBES, 8 * len(images))).astype(int)
        return _digests(_pixels(images.preview(row, SKETCHED_FROM)) for row in rows).tobytes()

    def read(rows: np.ndarray) -> Iterator[_Reading]:
        for row in progress(rows, "reading images"):
            picture = images.preview(row, SKETCHED_FROM)
            yield _Reading(_digest(_pixels(picture)), sketch(picture))

    probed = probe()
    repeats = probed == probe()
    held = Holdings(images.dataset)
    files = held.files()
    rows = np.arange(len(images))
    if not repeats:  # so it is known by what it draws from
        sources = held.digest(pixels_only=True) + content_of(files, cache_dir).digests.tobytes()
        blank = partial(np.zeros, (len(images), SKETCH_BYTES), np.uint8)
        return Content(rows.astype("<u8") ^ np.uint64(_digest(sources)), blank, repeats=False)
    if len(files) < len(images):
        return _remembered(None, rows, read)
    stamps = _digests(scan(files.stamp, np.arange(len(files)), "checking images"))
    return _remembered(Memory(cache_dir, probed + held.digest() + stamps.tobytes()), rows, read)


def _remembered(
    memory: Memory | None, keys: np.ndarray, read: Callable[[np.ndarray], Iterator[_Reading]]
) -> Content:
    """Return the content of the images with these keys, and read those that `memory` lacks."""
    digests = np.zeros(len(keys), "<u8")
    sketches = np.zeros((len(keys), SKETCH_BYTES), np.uint8)  # takes no memory until it is filled
    is_read = np.zeros(len(keys), dtype=bool)
    problems: dict[int, str] = {}

    def complete(name: str, array: np.ndarray) -> np.ndarray:
        with memory.turn() if memory else nullcontext():
            known = is_read | memory.recall(keys, name, array) if memory else is_read
            rows = np.flatnonzero(~known)
            readings = zip(rows.tolist(), read(rows), strict=True)
            while batch := list(islice(readings, _ROWS_A_FILE)):
                for row, found in batch:
                    is_read[row] = True
                    digests[row] = found.digest
                    if found.problem:
                        problems[row] = found.problem
                    if found.sketch is not None:
                        sketches[row] = found.sketch
                kept = [row for row, found in batch if found.is_settled and not found.problem]
                if memory:
                    memory.keep(keys[kept], {"digests": digests[kept], "sketches": sketches[kept]})
        return array

    complete("digests", digests)
    return Content(digests, cache(partial(complete, "sketches", sketches)), problems)
