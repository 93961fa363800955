"""Which files Discreta wrote, and so may replace or delete.

A model, a checkpoint or a record says so itself, by the name of its format. Any other file, such as
a page, a picture or a table, is listed with a digest in its folder's ledger. It is the user's from
the moment that they edit it.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

LEDGER = ".discreta"
_PICTURES = ("samples.png", "trajectories.png", "comparison.png", "study.png")
REPORT_FILES = ("report.html", "metrics.json", *_PICTURES)
_MARKER = re.compile(rb'"format": ?"discreta\.|\A.{0,8}discreta\.classifier\.onnx', re.DOTALL)
_BYTES_READ = 2**24

# How the outputs of the releases that kept no ledger begin.
_RECORD = rb'{\s*"version": 1,\s*"(identity|inputs|validation|count)":'
_PLOT = rb"\x89PNG.{37}Software\0Matplotlib"
_WITHOUT_LEDGER = {
    r"(run|conversion|result|audit)\.json": _RECORD,
    r"config\.yaml": rb"version: 1\noutput_dir: ",
    r"report\.html": rb"<!doctype html>.{0,2000}color: #1f2328; max-width: 62rem",
    r"metrics\.json": rb'{\n  "(split|step|backend|val_loss)":',
    r"study\.md": "Mean ± standard deviation over".encode(),
    r"study\.csv": rb'"condition","model"',
    r"(samples|trajectories|comparison|study|step-\d{8})\.png": _PLOT,
}


def is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    digests = [digest for name, digest in _entries(path.parent) if name == path.name]
    head = _head(path)
    return _digest(path, head) in digests or _is_marked(path, head)


def record(written: Path, path: Path) -> None:
    """List the file `written` as ours, under the `path` that it is about to take.

    Lines are only ever added, so writers need no lock, and after a crash both files are ours.
    """
    head = _head(written)
    if _is_marked(written, head):
        return
    ledger = path.with_name(LEDGER)
    entries = [] if ledger.exists() else _entries(path.parent)
    entries.append((path.name, _digest(written, head)))
    with ledger.open("a") as file:
        file.write("".join(f"\n{json.dumps(entry)}" for entry in entries))


def _entries(folder: Path) -> list[tuple[str, str]]:
    if not (folder / LEDGER).exists():
        return [(path.name, _digest(path, _head(path))) for path in _from_before_the_ledger(folder)]
    entries = []
    for line in (folder / LEDGER).read_bytes().splitlines():
        with suppress(ValueError, TypeError):  # a line that a crash cut short
            name, digest = json.loads(line)
            entries.append((name, digest))
    return entries


def _from_before_the_ledger(folder: Path) -> list[Path]:
    found = [
        path
        for path in folder.iterdir()
        for name, start in _WITHOUT_LEDGER.items()
        if re.fullmatch(name, path.name) and re.match(start, _head(path), re.DOTALL)
    ]
    # Anyone's plot begins as ours do, so it counts only beside our page or in a run's report.
    is_in_run = any((parent / "run.json").exists() for parent in folder.resolve().parents[:2])
    return found if is_in_run or any(path.suffix != ".png" for path in found) else []


def _is_marked(path: Path, head: bytes) -> bool:
    return path.suffix not in (".html", ".md", ".csv") and bool(_MARKER.search(head))


def _digest(path: Path, head: bytes) -> str:
    return hashlib.sha256(b"%d " % path.stat().st_size + head).hexdigest()[:16]


def _head(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_BYTES_READ)
    return b""
