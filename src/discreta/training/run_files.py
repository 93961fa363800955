"""The files that a run writes, and the user's own that may lie among them."""

from collections.abc import Collection
from pathlib import Path

from discreta.console import note
from discreta.errors import DiscretaError, first_few
from discreta.files import check_replaceable, may_replace, write_text
from discreta.training.config import RunConfig

_REPORT = ["report/report.html", "report/metrics.json"]
_PROGRESS = ["config.yaml", "metrics.jsonl", "checkpoints/step-*", "model/*.safetensors"]


def check_run_files(run: Path, results: Collection[str], is_new: bool) -> None:
    """Raise, before any long work, if the run would end by replacing a file that is not its own."""
    if is_new and (found := [path for name in _PROGRESS for path in run.glob(name)]):
        raise DiscretaError(
            f"{run}: not a run's folder, and it holds {first_few(found)}. "
            "Nothing was changed; choose another output_dir"
        )
    check_replaceable(*(run / name for name in (*results, *_REPORT)))


def write_config(run: Path, config: RunConfig) -> None:
    """Write the values in effect to `config.yaml`, unless the user has edited that file."""
    path = run / "config.yaml"
    if may_replace(path):
        write_text(path, config.to_yaml())
    else:
        note(f"{path} has your edits, and is kept; the values in effect are in run.json")
