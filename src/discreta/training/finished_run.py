"""What `train` returns: the run's folder, which in a notebook shows its report."""

from collections.abc import Iterable
from html import escape
from pathlib import Path, PosixPath
from typing import Any

from discreta.callbacks import Callback, Row
from discreta.console import is_main_process
from discreta.errors import DiscretaError
from discreta.files import read_json, read_text
from discreta.training.logs import read_rows


class Run(PosixPath):
    """A path like any other, with the run's results at hand."""

    @property
    def metrics(self) -> dict[str, Any]:
        """The final figures."""
        return read_json(self / "report" / "metrics.json")

    @property
    def history(self) -> list[Row]:
        """The rows of `metrics.jsonl`, as `pandas.DataFrame` takes them."""
        return read_rows(self)

    def _repr_html_(self) -> str | None:
        if not (page := self / "report" / "report.html").is_file():
            return None
        style = "width: 100%; height: 40rem; border: 0; background: white"
        return f'<iframe style="{style}" srcdoc="{escape(read_text(page))}"></iframe>'


def checked(callbacks: Iterable[Callback]) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [None]
    if not all(isinstance(callback, Callback) for callback in listed):
        raise DiscretaError("callbacks must be a list of instances of discreta.Callback")
    return listed


def finished(folder: Path, callbacks: Iterable[Callback]) -> Run:
    """Tell the callbacks of a run whose report is written, and return it."""
    run = Run(folder)
    for callback in callbacks if is_main_process() else ():
        callback.on_end(run, run.metrics)
    return run
