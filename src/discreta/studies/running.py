"""Running whatever a study has not run yet."""

import itertools
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from discreta.console import note
from discreta.data.content import same_data
from discreta.errors import DiscretaError
from discreta.streams import lasting_streams
from discreta.studies.config import Planned, StudyConfig
from discreta.training.config import RunConfig
from discreta.training.run_folder import folder_of, holds_another_run, lock
from discreta.versions import Format, Stored, added

RESULT = Format("discreta.result", [[added({"scored_on": None})]])


@dataclass(frozen=True)
class Trial:
    study: StudyConfig
    plan: Planned

    @classmethod
    def place(cls, study: StudyConfig, config: RunConfig) -> "Trial":
        """Find the run's folder. If its data has changed, that is a new one."""
        stem = config.output_dir
        names = (f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))
        plans = (study.plan(config.updated({"output_dir": name})) for name in names)
        return cls(study, next(p for p in plans if not holds_another_run(p.config, p.identity)))

    @property
    def result_path(self) -> Path:
        return folder_of(self.plan.config) / "result.json"

    def result(self) -> Stored:
        return RESULT.read_json(self.result_path)

    def is_done(self) -> bool:
        if not self.result_path.exists():
            return False
        scored_on = self.result()["scored_on"]
        return scored_on is None or same_data(scored_on, self.plan.scored_on)

    @lasting_streams()  # a job's process has streams of its own
    def run(self) -> None:
        result = self.study.run(self.plan.config)
        RESULT.write_json(self.result_path, {**result, "scored_on": self.plan.scored_on})


def run_study(study: StudyConfig) -> Path:
    """Run whatever has not been run, write the tables, and return the study's folder."""
    from discreta.studies.tables import Group, check_tables, write_tables  # matplotlib is slow

    if "LOCAL_RANK" in os.environ:
        raise DiscretaError("a study does not run under torchrun; set jobs=N for parallel runs")
    folder = Path(study.output_dir).expanduser()
    if not (cells := list(study.cells())):
        raise DiscretaError("an axis of the study's grid has no values")
    check_tables(folder)
    with lock(folder):
        rates: Sequence[float | None] = study.learning_rates or [None]
        first, *others = dict.fromkeys(study.seeds)
        rows = [
            [Trial.place(study, c.run_config(folder, first, lr)) for lr in rates] for c in cells
        ]
        _run_all([trial for row in rows for trial in row], study.jobs)
        for cell, row in zip(cells, rows, strict=True):
            best = max(row, key=lambda trial: trial.result()["validation"])
            repeats = [cell.run_config(folder, seed, rates[row.index(best)]) for seed in others]
            row[:] = [best, *(Trial.place(study, config) for config in repeats)]
        _run_all([trial for row in rows for trial in row], study.jobs)
        groups = {
            (cell.condition, cell.model): Group(
                row[0].plan.config.optimizer.lr, [trial.result() for trial in row]
            )
            for cell, row in zip(cells, rows, strict=True)
        }
        write_tables(folder, study, groups)
    return folder


def _run_all(trials: Sequence[Trial], jobs: int) -> None:
    waiting = [trial for trial in trials if not trial.is_done()]
    note(f"study: {len(waiting)} runs to go, {len(trials) - len(waiting)} done")
    if jobs == 1 or len(waiting) < 2:
        for trial in waiting:
            trial.run()
        return
    threads = max(1, torch.get_num_threads() // jobs)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (threads,)) as pool:
        list(pool.map(Trial.run, waiting))
