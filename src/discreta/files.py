"""Reading users' text, and writing files so that a crash leaves the old one or the new one."""

import csv
import glob
import io
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from discreta.errors import DiscretaError, first_few

PathLike = str | os.PathLike[str]
_ABANDONED_SECONDS = 3600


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
    folder = writable_folder(path)
    if folder.exists() and any(folder.iterdir()):
        raise DiscretaError(f"{path} exists already; choose a new or empty folder")
    return folder


def refuse_to_replace(files: Sequence[Path]) -> None:
    """Raise if there are any `files`, which are a user's own and have names that we would write."""
    if files:
        raise DiscretaError(
            f"{first_few(files)}: not written by Discreta, and would be overwritten. "
            "Nothing was changed; choose another folder"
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
            text = file.readall().decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    except OSError as error:
        raise DiscretaError(f"{path}: {error.strerror}") from error
    if text is None or "\0" in text:
        raise DiscretaError(f"{path}: this is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DiscretaError(f"{path}: not valid JSON: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` once it is complete and on disk.

    Each writer has a folder of its own, so several may write one path, and the last one wins.
    """
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        _clear_abandoned(path)
        scratch.mkdir(parents=True)
        yield scratch / path.name
        _sync(scratch / path.name)
        (scratch / path.name).replace(path)
        _sync(path.parent)
    except OSError as error:
        raise DiscretaError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _clear_abandoned(path: Path) -> None:
    """Remove what killed writers of `path` left, once it is too old to be a living one's."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.*partial"):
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


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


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
