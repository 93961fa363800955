"""Arrays that are computed once, kept on disk in shards, and read by memory map.

A shard is named by the hash of all that went into it. So an interrupted cache goes on where it
stopped, a changed input makes a new shard, and runs can share a folder.
"""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from torch import Tensor

from discreta.console import note, progress
from discreta.errors import DiscretaError
from discreta.files import nearest_existing, replacing, writable_folder

VERSION = 1
SHARD_ROWS = 4096
SHARD_BYTES = 2**28
_SHARD_NAME = re.compile(r"v\d+-[0-9a-f]{24}\.npy")


@dataclass(frozen=True)
class Shards:
    paths: list[Path]
    count: int
    rows_per_shard: int
    row: np.dtype

    @classmethod
    def plan(cls, folder: Path, recipe: object, stamps: Iterable[bytes], row: np.dtype) -> "Shards":
        """Name the shards for rows with these `stamps`, computed as `recipe` says."""
        rows_per_shard = max(1, min(SHARD_ROWS, SHARD_BYTES // row.itemsize))
        paths, count, remaining = [], 0, iter(stamps)
        while chunk := list(islice(remaining, rows_per_shard)):
            digest = hashlib.sha256(repr((recipe, row.descr, chunk)).encode()).hexdigest()
            paths.append(folder / f"v{VERSION}-{digest[:24]}.npy")
            count += len(chunk)
        return cls(paths, count, rows_per_shard, row)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty(len(indices), self.row)
        for place, index in enumerate(indices):
            shard, offset = divmod(int(index), self.rows_per_shard)
            rows[place] = _mapped(self.paths[shard])[offset]
        return rows

    def missing(self) -> Iterator[tuple[Path, range]]:
        for shard, path in enumerate(self.paths):
            start = shard * self.rows_per_shard
            rows = range(start, min(self.count, start + self.rows_per_shard))
            if not _is_complete(path, rows):
                yield path, rows


Compute = Callable[[range], Iterable[np.ndarray]]
"""Yields the given rows in order, in batches."""


def fill(
    folder: Path, jobs: Sequence[tuple[Shards, Compute]], private: bool, reserved: int = 0
) -> None:
    """Write the missing shards. From a `private` folder, those of earlier inputs are removed."""
    if private:
        wanted = {path for shards, _ in jobs for path in shards.paths}
        for stale in set(folder.glob("v*-*.npy")) - wanted:
            if _SHARD_NAME.fullmatch(stale.name):
                stale.unlink()
    todo = [(s, compute, *shard) for s, compute in jobs for shard in s.missing()]
    if not todo:
        return
    needed = sum(len(rows) * shards.row.itemsize for shards, _, _, rows in todo)
    free = shutil.disk_usage(nearest_existing(writable_folder(folder))).free
    sizes = f"{needed / 1e6:,.1f} MB in {folder}, where {free / 1e6:,.0f} MB are free"
    if needed + reserved > free:
        others = f", and the checkpoints {reserved / 1e6:,.1f} MB" if reserved else ""
        raise DiscretaError(f"the cache needs {sizes}{others}; set data.cache_dir to a larger disk")
    note(f"caching {len(todo)} of {sum(len(s.paths) for s, _ in jobs)} shards: {sizes}")
    with progress(None, "caching", total=sum(len(rows) for *_, rows in todo)) as bar:
        for _, compute, path, rows in todo:
            if _is_complete(path, rows):  # another run has written it meanwhile
                bar.update(len(rows))
                continue
            batches = []
            for batch in compute(rows):
                batches.append(batch)
                bar.update(len(batch))
            with replacing(path, reserved=True) as scratch:
                np.save(scratch, np.concatenate(batches))


def records(row: np.dtype, **columns: Tensor) -> np.ndarray:
    """Return an encoder's outputs as rows of a shard."""
    rows = np.empty(len(next(iter(columns.values()))), row)
    for name, column in columns.items():
        if not column.half().isfinite().all():
            raise DiscretaError(f"an encoder's output ({name}) is not finite in 16 bits")
        rows[name] = column.cpu().numpy()
    return rows


def _is_complete(path: Path, rows: range) -> bool:
    try:
        return len(np.load(path, mmap_mode="r")) == len(rows)
    except (OSError, ValueError, EOFError):
        return False


@lru_cache(maxsize=400)  # each map holds a file descriptor
def _mapped(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r")
