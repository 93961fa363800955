"""Text for a terminal. Notes and progress bars go to standard error, from the first rank alone."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

_COLLECTED: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    if is_main_process():
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    if (collected := _COLLECTED.get()) is not None:
        collected.append(message)
    elif is_main_process():
        warnings.warn(message, stacklevel=2)


@contextmanager
def collecting_warnings(messages: list[str]) -> Iterator[None]:
    """Send `warn` to a list, in this thread alone. `catch_warnings` acts on the whole process."""
    token = _COLLECTED.set(messages)
    try:
        yield
    finally:
        _COLLECTED.reset(token)


def duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3600, "minutes": 60}
    name, size = next(((n, s) for n, s in units.items() if seconds >= 2 * s), ("seconds", 1))
    return f"{seconds / size:,.{1 if seconds < 10 else 0}f} {name}"


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], markdown: bool = False
) -> Iterator[str]:
    """Yield a table in aligned columns, or in Markdown, whose rows come as they are computed."""
    if markdown:
        yield f"| {' | '.join(header)} |\n{'|---' * len(header)}|"
        yield from (f"| {' | '.join(map(str, row))} |" for row in rows)
        return
    table = [header, *rows]
    widths = [max(len(str(cell)) for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(map(str.ljust, map(str, row), widths)).rstrip()


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Return a bar that appears only for slow work, and is sparing with a log file."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    defaults = {
        "desc": description,
        "delay": 1 if interactive else 15,
        "leave": False,
        "mininterval": 0.2 if interactive else 15,
        "maxinterval": 30,
        "disable": not is_main_process() or bool(os.environ.get("TQDM_DISABLE")),
    }
    return tqdm(items, **{**defaults, **options})
