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

from discreta.config import Document
from discreta.console import note
from discreta.data.content import same_data
from discreta.didicm.config import Config
from discreta.didicm.evaluation.scoring import evaluate_run
from discreta.didicm.migrations import STUDY, STUDY_RESULT
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.calibrating import calibrated
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.study_tables import Result, check_tables, write_tables
from discreta.didicm.run.task import best_by
from discreta.didicm.run.workflow import fit
from discreta.errors import DiscretaError
from discreta.streams import lasting_streams
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.logs import read_rows
from discreta.training.run_folder import holds_another_run, lock
from discreta.versions import Format

Overrides = dict[str, Any]


class Study(Document):
    recipes: ClassVar[str] = "didicm"
    format: ClassVar[Format] = STUDY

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
        """Return one run's config. Its folder is named by the values that the study sets."""
        config = self.config.updated({"seed": seed, **({"optimizer.lr": lr} if lr else {})})
        values = config.model_dump_json(exclude_unset=True, exclude={"device", "output_dir"})
        words = re.sub(r"[^a-z0-9]+", "-", f"{self.model} {self.condition}".lower())[:80]
        name = f"{words.strip('-')}-seed{seed}-{hashlib.sha256(values.encode()).hexdigest()[:8]}"
        return config.updated({"output_dir": folder / "runs" / name, "train.export": "best"})


@dataclass(frozen=True)
class Run:
    config: Config
    final_fingerprint: str
    """Of the images that it is scored on."""

    @classmethod
    def place(cls, config: Config) -> "Run":
        """Find the run's folder. If its data has changed, that is a new one."""
        names = (
            f"{config.output_dir}-{n}" if n > 1 else config.output_dir for n in itertools.count(1)
        )
        plans = (make_plan(config.updated({"output_dir": name})) for name in names)
        plan = next(p for p in plans if not holds_another_run(p.config, p.identity))
        return cls(plan.config, plan.splits.final.fingerprint())

    @property
    def result_path(self) -> Path:
        return Path(str(self.config.output_dir), "result.json")

    def result(self) -> dict[str, Any]:
        return STUDY_RESULT.read_json(self.result_path)

    def is_done(self) -> bool:
        if not self.result_path.exists():
            return False
        scored_on = self.result()["scored_on"]
        return scored_on is None or same_data(scored_on, self.final_fingerprint)


def run_study(study: Study) -> Path:
    """Run whatever has not been run, write the tables, and return the study's folder."""
    if "LOCAL_RANK" in os.environ:
        raise DiscretaError("a study does not run under torchrun; set jobs=N for parallel runs")
    folder, cells = Path(study.output_dir).expanduser(), list(study.cells())
    if not cells:
        raise DiscretaError("an axis of the study's grid has no values")
    check_tables(folder)
    with lock(folder):
        rates: Sequence[float | None] = study.learning_rates or [None]
        first, *others = dict.fromkeys(study.seeds)
        trials = [[Run.place(cell.run_config(folder, first, lr)) for lr in rates] for cell in cells]
        _run_all([run for row in trials for run in row], study.jobs)
        runs = []
        for cell, row in zip(cells, trials, strict=True):
            best = max(row, key=lambda run: run.result()["validation"])
            repeats = [cell.run_config(folder, seed, rates[row.index(best)]) for seed in others]
            runs += [(cell, run) for run in (best, *map(Run.place, repeats))]
        _run_all([run for _, run in runs], study.jobs)
        results = [
            Result(cell.condition, cell.model, run.config.optimizer.lr, run.result())
            for cell, run in runs
        ]
        write_tables(folder, results)
    return folder


def _run_all(runs: Sequence[Run], jobs: int) -> None:
    waiting = [run for run in runs if not run.is_done()]
    note(f"study: {len(waiting)} runs to go, {len(runs) - len(waiting)} done")
    if jobs == 1 or len(waiting) < 2:
        for run in waiting:
            _run(run)
        return
    threads = max(1, torch.get_num_threads() // jobs)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (threads,)) as pool:
        list(pool.map(_run, waiting))


@lasting_streams()  # a job's process has streams of its own
def _run(planned: Run) -> None:
    """Train one run, and evaluate both its best checkpoint and its last."""
    run, splits = fit(planned.config)
    classifier, checkpoints = Classifier.load(run, planned.config.device), Checkpoints(run)
    best = last = evaluate_run(classifier, splits, run)
    step = checkpoints.steps()[-1]
    if step != classifier.step:
        classifier.network.load_state_dict(Checkpoint.read(checkpoints.path(step)).weights)
        classifier = calibrated(replace(classifier, step=step), splits.calibration)
        last = evaluate_run(classifier, splits, run)
    validation = max(row.get(best_by(classifier.config), 0) for row in read_rows(run))
    result = {"validation": validation, "best": best, "last": last}
    STUDY_RESULT.write_json(planned.result_path, {**result, "scored_on": planned.final_fingerprint})
