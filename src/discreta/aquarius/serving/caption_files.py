"""Files of captions to draw: one on each line, a table with a caption column, or COCO's JSON."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from discreta.data.captioned import clean_captions
from discreta.data.tables import CSV_SUFFIXES, read_table
from discreta.data.targets import CAPTIONS
from discreta.errors import DiscretaError
from discreta.files import as_text, existing, read_json

Caption = dict[str, Any]
"""The `text`, and where it stands in its file: the `line`, or COCO's `image_id` and `id`."""


@dataclass(frozen=True)
class Captions:
    """They lie in a temporary file, so they take no memory, and a pipe need be read only once."""

    spool: IO[bytes]
    count: int
    digest: str

    def __iter__(self) -> Iterator[Caption]:
        self.spool.seek(0)
        return map(json.loads, self.spool)


@contextmanager
def open_captions(path: Path) -> Iterator[Captions]:
    count = 0
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as spool:
        for caption in _read(existing(path)):
            row = f"{json.dumps(caption)}\n".encode()
            spool.write(row)
            digest.update(row)
            count += 1
        if not count:
            raise DiscretaError(f"{path}: there is no prompt in it; write one on each line")
        yield Captions(spool, count, digest.hexdigest()[:16])


def _read(path: Path) -> Iterator[Caption]:
    if path.is_dir():
        raise DiscretaError(f"{path} is a folder; --prompts takes the file that lists the captions")
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _from_coco(path)
    if suffix in (*CSV_SUFFIXES, ".jsonl", ".parquet"):
        return _from_table(path)
    return _from_lines(path)


def _from_lines(path: Path) -> Iterator[Caption]:
    # Latin-1 passes the bytes on unchanged, and Python splits them at any kind of line end.
    with path.open(encoding="latin-1") as file:
        for line, content in enumerate(file, 1):
            for text in clean_captions(as_text(content.encode("latin-1"), f"{path}, line {line}")):
                yield {"text": text, "line": line}


def _from_table(path: Path) -> Iterator[Caption]:
    table = read_table(str(path), CAPTIONS.columns)
    column = table.column(CAPTIONS.columns, CAPTIONS.noun)
    if column is None:
        raise table.lacks(CAPTIONS.columns, CAPTIONS.noun)
    for line, cell in zip(table.lines, table.columns[column], strict=True):
        yield from _each(cell, f"{path}, line {line}", line=line)


def _from_coco(path: Path) -> Iterator[Caption]:
    content = read_json(path)
    try:
        entries = [(e["caption"], e["image_id"], e.get("id")) for e in content["annotations"]]
    except (KeyError, TypeError) as error:
        raise DiscretaError(
            f"{path}: not a COCO captions file, with annotations (image_id, caption); "
            "give other prompts as text, with one on each line"
        ) from error
    for cell, image_id, id_ in entries:
        yield from _each(cell, f"{path}, image {image_id}", image_id=image_id, id=id_)


def _each(cell: object, where: str, **place: object) -> list[Caption]:
    if not (texts := clean_captions(cell)):
        raise DiscretaError(f"{where}: the caption is empty, or is no text; correct or remove it")
    return [{"text": text, **place} for text in texts]
