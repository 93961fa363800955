"""A study: every model under every condition, over seeds, from one config."""

import hashlib
import itertools
import multiprocessing
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import Field

from discreta.console import note
from discreta.didicm.config import Config
from discreta.didicm.evaluation.scoring import evaluate
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.study_tables import Result, write_tables
from discreta.didicm.run.task import calibrated
from discreta.didicm.run.workflow import fit
from discreta.errors import DiscretaError
from discreta.files import read_json, write_json
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.config import VersionedDocument
from discreta.training.logs import read_rows
from discreta.training.run_folder import lock

Overrides = dict[str, Any]
RESULT_VERSION = 1


class Study(VersionedDocument):
    recipes: ClassVar[str] = "didicm"

    output_dir: str = Field("runs/study", min_length=1)
    """The folder for the tables, and for the runs under `runs/`."""
    base: Overrides = Field(default_factory=dict)
    """Config keys for every run."""
    grid: dict[str, list[Any] | dict[str, Overrides | None]] = Field(default_factory=dict)
    """Axes of conditions: a config key with a list of values, or a name with named sets of keys."""
    models: dict[str, Overrides | None] = Field(min_length=1)
    """The contestants, each a name with its config keys."""
    seeds: list[int] = Field([0], min_length=1)
    """Every model runs under every condition with each of these."""
    learning_rates: list[float] = Field(default_factory=list)
    """If given, each model and condition takes the one that validates best with the first seed."""
    jobs: int = Field(1, ge=1, le=256)
    """Runs at a time. They share the cores, and the GPU."""

    @classmethod
    def _from_file(cls, values: dict[str, Any], file: Path) -> dict[str, Any]:
        return values  # a dot in an axis or a model's name is part of that name

    def cells(self) -> Iterator["Cell"]:
        axes = [
            [(f"{axis}={value}", {axis: value}) for value in values]
            if isinstance(values, list)
            else list(values.items())
            for axis, values in self.grid.items()
        ]
        for condition in itertools.product(*axes):
            for model, settings in self.models.items():
                config = Config()
                for layer in (self.base, *(keys for _, keys in condition), settings):
                    config = config.updated(layer or {})
                yield Cell(", ".join(name for name, _ in condition), model, config)


@dataclass(frozen=True)
class Cell:
    condition: str
    model: str
    config: Config

    def run_config(self, folder: Path, seed: int, lr: float | None) -> Config:
        """Return one run's config. Its folder is named by its values, so a change runs anew."""
        config = self.config.updated({"seed": seed, **({"optimizer.lr": lr} if lr else {})})
        values = config.model_dump_json(exclude_unset=True, exclude={"device", "output_dir"})
        words = re.sub(r"[^a-z0-9]+", "-", f"{self.model} {self.condition}".lower())[:80]
        name = f"{words.strip('-')}-seed{seed}-{hashlib.sha256(values.encode()).hexdigest()[:8]}"
        return config.updated({"output_dir": folder / "runs" / name, "train.export": "best"})


def run_study(study: Study) -> Path:
    """Run whatever has not been run, write the tables, and return the study's folder."""
    if "LOCAL_RANK" in os.environ:
        raise DiscretaError("a study does not run under torchrun; set jobs=N for parallel runs")
    folder, cells = Path(study.output_dir).expanduser(), list(study.cells())
    if not cells:
        raise DiscretaError("an axis of the study's grid has no values")
    with lock(folder):
        rates: Sequence[float | None] = study.learning_rates or [None]
        trials = [[cell.run_config(folder, study.seeds[0], lr) for lr in rates] for cell in cells]
        _run_all([config for row in trials for config in row], study.jobs)
        chosen = [max(row, key=lambda config: _result(config)["validation"]) for row in trials]
        runs = [
            (cell, cell.run_config(folder, seed, rates[row.index(best)]))
            for cell, row, best in zip(cells, trials, chosen, strict=True)
            for seed in dict.fromkeys(study.seeds)
        ]
        _run_all([config for _, config in runs], study.jobs)
        results = [
            Result(cell.condition, cell.model, config.optimizer.lr, _result(config))
            for cell, config in runs
        ]
        write_tables(folder, results)
    return folder


def _result_path(config: Config) -> Path:
    return Path(str(config.output_dir), "result.json")


def _result(config: Config) -> dict[str, Any]:
    result = read_json(_result_path(config))
    if result["version"] > RESULT_VERSION:
        raise DiscretaError(f"{_result_path(config)}: a newer Discreta wrote this; upgrade")
    return result


def _run_all(configs: Sequence[Config], jobs: int) -> None:
    waiting = [config for config in configs if not _result_path(config).exists()]
    note(f"study: {len(waiting)} runs to go, {len(configs) - len(waiting)} done")
    if jobs == 1 or len(waiting) < 2:
        for config in waiting:
            _run(config)
        return
    threads = max(1, torch.get_num_threads() // jobs)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (threads,)) as pool:
        list(pool.map(_run, waiting))


def _run(config: Config) -> None:
    """Train one run, and evaluate both its best checkpoint and its last."""
    run, splits = fit(config)
    classifier, checkpoints = Classifier.load(run, config.device), Checkpoints(run)
    best = last = evaluate(classifier, splits.final_name, splits.final)
    step = checkpoints.steps()[-1]
    if step != classifier.step:
        classifier.network.load_state_dict(Checkpoint.read(checkpoints.path(step)).weights)
        classifier = calibrated(replace(classifier, step=step), splits.calibration)
        last = evaluate(classifier, splits.final_name, splits.final)
    validation = max(row.get("val_top1", 0) for row in read_rows(run))
    result = {"version": RESULT_VERSION, "validation": validation, "best": best, "last": last}
    write_json(_result_path(config), result)
