"""Reading users' text, and the only ways in which Discreta writes or deletes a lasting file.

They share one rule: nothing is replaced or deleted that Discreta did not write. A crash leaves
the old file or the new one.
"""

import csv
import filecmp
import io
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from discreta.errors import DiscretaError, first_few
from discreta.ownership import LEDGER, is_ours, record

PathLike = str | os.PathLike[str]
_ABANDONED_SECONDS = 3600
_SCRATCH = f".*.{'[0-9a-f]' * 8}.partial"


def existing(path: PathLike) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        raise DiscretaError(f"{path}: no such file or folder")
    return found


def nearest_existing(path: Path) -> Path:
    """Return `path`, or else the closest of its parents that is there."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def writable_folder(path: PathLike) -> Path:
    """Return the folder, if files can be made in it. It need not exist, and is not made."""
    folder = Path(path).expanduser()
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
        with suppress(FileNotFoundError):
            folder.stat()  # its name may be too long
    except OSError as error:
        raise DiscretaError(
            f"{path}: cannot write there: {error.strerror}; choose another folder"
        ) from error
    return folder


def unused_folder(path: PathLike) -> Path:
    """Return the folder, if it is new, empty, or holds only what a killed command left hidden."""
    folder = writable_folder(path)
    if folder.exists() and not all(map(_is_litter, folder.iterdir())):
        raise DiscretaError(f"{path} exists already; choose a new or empty folder")
    return folder


def _is_litter(path: Path) -> bool:
    return path.name in (LEDGER, ".lock", ".DS_Store") or path.match(_SCRATCH)


def may_replace(path: Path) -> bool:
    return not os.path.lexists(path) or is_ours(path)


def check_replaceable(*paths: Path) -> None:
    """Raise unless each path is free, or holds what Discreta wrote. Call it before long work."""
    if theirs := [path for path in paths if not may_replace(path)]:
        raise _in_the_way(theirs)


def _in_the_way(theirs: Sequence[Path]) -> DiscretaError:
    return DiscretaError(
        f"{first_few(theirs)}: not written by Discreta, or edited since, and would be "
        "overwritten. Move that away, or choose another place for the output"
    )


def check_apart(out: Path, inputs: Iterable[PathLike], is_run: bool) -> None:
    """Raise if a command's output, a file or the folder of a run, would replace its input."""
    target = out.resolve()
    for given in inputs:
        source = Path(given).expanduser().resolve()
        if is_run:
            overlaps = source.exists() and target in (source, *source.parents)
        else:  # the top of a run holds none of its weights
            is_inside = source in target.parents and not target.with_name("run.json").exists()
            holds_weights = is_inside and target.suffix == ".safetensors"
            overlaps = target.is_file() and (target == source or holds_weights)
        if overlaps:
            raise DiscretaError(
                f"{out}: writing there would replace the input {given}. "
                "Nothing was changed; choose another --out"
            )


def head(path: Path, size: int = 1000) -> bytes:
    """Return a file's first bytes, or none if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(size)
    return b""


def read_text(path: PathLike) -> str:
    try:
        # Unbuffered, because a data set may have a caption file for each of its images.
        with io.FileIO(path) as file:
            return as_text(file.readall(), path)
    except OSError as error:
        raise DiscretaError(f"{path}: {error.strerror}") from error


def read_names(path: PathLike) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def as_text(content: bytes, source: object) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise DiscretaError(f"{source}: this is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, source: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DiscretaError(f"{source}: not valid JSON: {error}") from error


@contextmanager
def replacing(path: Path, reserved: bool = False) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` once it is complete and on disk.

    Several may write one path, and the last one wins. A `reserved` name can only be Discreta's,
    whatever the file holds: that of a run's log, or a hash in a cache.
    """
    with _scratch_for(path) as scratch:
        written = scratch / path.name
        yield written
        if not reserved:
            if not may_replace(path):
                if path.is_file() and filecmp.cmp(written, path, False):
                    return
                raise _in_the_way([path])
            record(written, path)
        _move(written, path)


def write_new(names: Iterable[Path], content: bytes) -> Path:
    """Write under the first of `names` that is free, though others take names too; return it."""
    for path in names:
        if os.path.lexists(path):
            continue
        with _scratch_for(path) as scratch, suppress(FileExistsError):
            (written := scratch / path.name).write_bytes(content)
            _sync(written)
            path.touch(exist_ok=False)
            _move(written, path)
            return path
    raise DiscretaError("no name is free for the output; choose another folder")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose contents move into the unused `folder` once all are there."""
    is_new = not unused_folder(folder).exists()
    try:
        with _scratch_for(folder / "contents", shown=folder) as scratch:
            yield scratch
            unused_folder(folder)
            for item in scratch.iterdir():
                _move(item, folder / item.name)
    finally:
        if is_new:
            with suppress(OSError):  # unless it has been filled
                folder.rmdir()
    for leftover in folder.glob(".contents.*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def remove(path: Path) -> None:
    """Delete what Discreta wrote at or under `path`, and the folders that this leaves empty."""
    if path.is_dir() and not path.is_symlink():
        for item in list(path.iterdir()):
            remove(item)
        if all(map(_is_litter, path.iterdir())):
            shutil.rmtree(path)
    elif is_ours(path):
        path.unlink()


@contextmanager
def _scratch_for(path: Path, shown: Path | None = None) -> Iterator[Path]:
    """Yield a hidden folder beside `path`, which is this writer's own. Errors name `shown`."""
    scratch = path.with_name(f".{path.name[:200]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        _clear_abandoned(path.parent.absolute())
        scratch.mkdir(parents=True)
        yield scratch
    except OSError as error:
        raise DiscretaError(f"{shown or path}: cannot write: {error.strerror or error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move(written: Path, path: Path) -> None:
    _sync(written)
    written.replace(path)
    _sync(path.parent)


@cache  # once, for a folder may take a million files
def _clear_abandoned(folder: Path) -> None:
    """Remove what killed writers left, once it is too old to be a living one's."""
    for scratch in folder.glob(_SCRATCH):
        with suppress(OSError):
            touched = max(item.stat().st_mtime for item in (scratch, *scratch.iterdir()))
            if time.time() - touched > _ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, reserved: bool = False) -> None:
    with replacing(path, reserved) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        shutil.copyfile(source, scratch)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV with text quoted, and with an apostrophe where a spreadsheet sees a formula."""
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
            for cell in row
        )
    return out.getvalue()
