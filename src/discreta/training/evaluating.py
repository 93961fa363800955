"""What evaluating a finished run needs, for any model: safe data, and a place for the results."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from discreta.console import note
from discreta.data.content import same_data
from discreta.errors import DiscretaError
from discreta.files import PathLike, check_replaceable, existing, nearest_existing, writable_folder
from discreta.training.run_folder import enclosing_run


class Splits(Protocol):
    @property
    def final_name(self) -> str: ...

    def fingerprint(self) -> str: ...


S = TypeVar("S", bound=Splits)


def splits_as_trained(make: Callable[[], S], fingerprint: str | None, path: str | None) -> S:
    """Return a run's splits from `make`, if the final one is sure to hold no training image."""
    if fingerprint is None:
        raise DiscretaError(
            "this model does not know where its data is; give the run's folder, "
            "or pass --data PATH with new images"
        )
    splits = make()
    if splits.final_name != "test" and not same_data(fingerprint, splits.fingerprint()):
        raise DiscretaError(
            f"{path} has changed since training, so its validation split "
            "could now hold training images; pass --data PATH with new images"
        )
    return splits


def report_folder(model: PathLike, out: Path | None, usual: bool, pictures: Sequence[str]) -> Path:
    """Return where an evaluation writes. One with other settings spares the run's own report."""
    path, run = existing(model), enclosing_run(model)
    home = run or (path if path.is_dir() else path.parent)
    folder = out or (home / "report" if usual else home / "report" / "other")
    if not out and not os.access(nearest_existing(folder), os.W_OK):
        return Path(tempfile.mkdtemp(prefix="discreta-report-"))  # the model is someone else's
    names = ["report.html", "metrics.json", *pictures]
    check_replaceable(*(writable_folder(folder) / name for name in names))
    return folder


def print_results(metrics: Mapping[str, Any], summary: str, report: Path, as_json: bool) -> None:
    page = report / "report.html"
    if as_json:
        note(f"evaluated on: {metrics['split']}; report: {page}")
    print(json.dumps(metrics, indent=2) if as_json else f"{summary}\nreport: {page}")
