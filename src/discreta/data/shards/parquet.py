"""Parquet shards, as the Hugging Face hub and img2dataset write them."""

import json
import os
import threading
from collections.abc import Iterator
from typing import Any

from discreta.console import warn
from discreta.data.shards.images import Sample
from discreta.data.split_names import split_in
from discreta.data.tables import no_column, open_parquet, reading
from discreta.data.targets import Target
from discreta.errors import DiscretaError, first_few

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes", "bytes")
_BATCH_BYTES, _SLOW_GROUP_BYTES = 2**22, 2**26


def _image_column(file: Any, shard: str) -> str | None:
    """Return the path of the column of encoded images: "image.bytes" on the hub."""
    binary = {
        column.path.removesuffix(".bytes"): column.path
        for column in file.schema
        if column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
    }
    found = [name for name in binary if name.lower() in _IMAGE_COLUMNS] or list(binary)
    if len(found) > 1:
        raise DiscretaError(f"{shard}: {first_few(found)} could each be the image column; keep one")
    return binary[found[0]] if found else None


def samples(shard: str, target: Target) -> Iterator[Sample]:
    """Yield each row of a shard. Its place is its row group, and its row in that."""
    with reading(shard), open_parquet(shard) as file:
        if (image := _image_column(file, shard)) is None:
            return
        column, leaves = target.column_among(file.schema_arrow.names, shard), _leaves(file)
        naming = next(
            (c for c in (image.removesuffix("bytes") + "path", "key") if c in leaves), None
        )
        splitting = next((c for c in leaves if c.lower() == "split"), None)
        classes, number = _class_names(file, column), 0
        for group in range(file.num_row_groups):
            facts = file.metadata.row_group(group)
            if facts.total_byte_size > _SLOW_GROUP_BYTES:
                warn(
                    "the parquet shards have row groups of more than 64 MB, and each image is "
                    "reached from the start of its group; rewrite them with row_group_size=100"
                )
            cells = (_cells(file, group, name) for name in (naming, column, splitting))
            rows = zip(_present(file, group, image), *cells, strict=True)
            for row, (has_image, name, value, split) in enumerate(rows):
                if classes and isinstance(value, int):
                    value = classes[value] if 0 <= value < len(classes) else None
                name = str(name or number + row).rpartition("/")[2]
                place = (group, row) if has_image else None
                yield Sample(name, place, target.clean(value), split_in(str(split)), bool(classes))
            number += facts.num_rows


def fault(shard: str, target: Target) -> DiscretaError:
    """Say why a file yields no image with a label or caption."""
    with reading(shard), open_parquet(shard) as file:
        columns, has_images = file.schema_arrow.names, _image_column(file, shard)
    if not has_images:
        return DiscretaError(
            f"{shard}: no column holds images; the columns are: {', '.join(columns)}"
        )
    if column := target.column_among(columns, shard):
        return DiscretaError(f"{shard}: no image has a {target.noun} in the column '{column}'")
    return no_column(columns, target.columns, target.noun, shard)


def _leaves(file: Any) -> list[str]:
    return [column.path for column in file.schema]


def _class_names(file: Any, column: str | None) -> list[str]:
    """Return the names that the hub keeps for a column of class numbers."""
    try:
        info = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]
        return list(info["features"][column]["names"])
    except (KeyError, TypeError, ValueError):
        return []


def _batches(file: Any, group: int, column: str) -> Iterator[Any]:
    """Yield one column of a row group, in arrays of a few megabytes."""
    facts = file.metadata.row_group(group)
    rows = max(1, facts.num_rows * _BATCH_BYTES // max(1, facts.total_byte_size))
    for batch in file.iter_batches(min(rows, 2**16), [group], [column], use_threads=False):
        array = batch.column(0)
        yield array if batch.schema.names == [column] else array.flatten()[0]


def _cells(file: Any, group: int, column: str | None) -> list[Any]:
    if column is None:
        return [None] * file.metadata.row_group(group).num_rows
    return [cell for array in _batches(file, group, column) for cell in array.to_pylist()]


def _present(file: Any, group: int, column: str) -> list[bool]:
    """Return which rows have an image. The file's statistics mostly spare reading them."""
    facts = file.metadata.row_group(group)
    statistics = facts.column(_leaves(file).index(column)).statistics
    if statistics is not None and statistics.has_null_count and not statistics.null_count:
        return [True] * facts.num_rows
    return [cell.is_valid for array in _batches(file, group, column) for cell in array]


class Cursor(threading.local):
    """Fetches images, and keeps its place so that reading in order passes each row once.

    Every thread has its own place, and a worker process starts without one.
    """

    def __init__(self) -> None:
        self._columns: dict[str, str] = {}
        self._group: tuple[int, str, int] | None = None
        self._batches: Iterator[Any] = iter(())
        self._start = 0
        self._batch: Any = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Cursor, ()

    def __call__(self, shard: str, group: int, row: int) -> bytes:
        with reading(shard):
            previous, self._group = self._group, None  # a failure leaves no place to go on from
            if previous != (os.getpid(), shard, group) or row < self._start:
                self._rewind(shard, group)
            while row >= self._start + len(self._batch):
                self._start, self._batch = self._start + len(self._batch), next(self._batches)
            self._group = os.getpid(), shard, group
            return self._batch[row - self._start].as_py() or b""

    def _rewind(self, shard: str, group: int) -> None:
        file = open_parquet(shard)
        # A look at the schema ties the file's footer in a cycle, which memory would fill up with.
        if shard not in self._columns:
            self._columns[shard] = str(_image_column(file, shard))
        self._batches = _batches(file, group, self._columns[shard])
        self._start, self._batch = 0, ()
