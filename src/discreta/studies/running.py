"""Running whatever a study has not run yet."""

import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from discreta.config import Overrides
from discreta.console import note
from discreta.data.content import same_data
from discreta.errors import DiscretaError
from discreta.files import PathLike
from discreta.randomness import borrowed_generators
from discreta.streams import lasting_streams
from discreta.studies.cells import Cell
from discreta.studies.config import Keys, Planned, StudyConfig
from discreta.studies.results import CLEAN, Group, Results
from discreta.training.run_folder import folder_of, holds_another_run, lock
from discreta.versions import Format, Stored, added

RESULT = Format("discreta.result", [[added({"scored_on": None})]])


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    study: StudyConfig
    cell: Cell
    plan: Planned
    tests: Sequence[Keys] = ()

    @classmethod
    def place(cls, study: StudyConfig, cell: Cell, seed: int, lr: float | None) -> Self:
        """Find the run's folder. If its data or its parts have changed, that is a new one."""
        config = cell.run_config(Path(study.output_dir).expanduser(), seed, lr)
        stem = config.output_dir
        names = (f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))
        plans = (study.plan(config.updated({"output_dir": name}), cell.parts) for name in names)
        plan = next(plan for plan in plans if not holds_another_run(plan.config, plan.identity))
        return cls(study, cell, plan)

    @property
    def folder(self) -> Path:
        return folder_of(self.plan.config)

    def result(self) -> Stored:
        """Return what is stored of the run, unless it was scored on other images."""
        if not (path := self.folder / "result.json").exists():
            return {}
        result = RESULT.read_json(path)
        scored_on = result["scored_on"]
        return result if scored_on is None or same_data(scored_on, self.plan.scored_on) else {}

    def scores(self, test: Keys | None) -> Stored:
        """Return each checkpoint's metrics, on clean images or under a `test`, if they exist."""
        result = self.result()
        return result if test is None else result.get("corrupted", {}).get(_name(test), {})

    def is_done(self) -> bool:
        return all(map(self.scores, [None, *self.tests]))

    @lasting_streams()  # a job's process has streams of its own
    def run(self) -> None:
        config = self.plan.config
        if not self.result():
            self._store(self.study.run(config, self.cell.parts_of_a_run()))
        if missing := [test for test in self.tests if not self.scores(test)]:
            scored = self.study.rescore(config, self.cell.parts, missing)
            for test, scores in zip(missing, scored, strict=True):
                result = self.result()
                result.setdefault("corrupted", {})[_name(test)] = scores
                self._store(result)

    def _store(self, result: Stored) -> None:
        RESULT.write_json(self.folder / "result.json", result | {"scored_on": self.plan.scored_on})


def _name(test: Keys) -> str:
    return json.dumps(test, sort_keys=True)


def run_study(study: StudyConfig) -> Results:
    """Run whatever has not been run, write the tables, and return them."""
    if "LOCAL_RANK" in os.environ:
        raise DiscretaError("a study does not run under torchrun; set jobs=N for parallel runs")
    folder = Path(study.output_dir).expanduser()
    if not (cells := list(study.cells())):
        raise DiscretaError("an axis of the study's grid has no values")
    if study.jobs > 1 and (names := [name for cell in cells for name in cell.parts]):
        raise DiscretaError(
            f"jobs is {study.jobs}, but '{names[0]}' exists in this process alone; set jobs to 1"
        )
    tests = study.tests()
    Results.check_files(folder)
    with lock(folder):
        chosen = _with_best_rates(study, cells)
        rows = [[replace(trial, tests=[*tests.values()]) for trial in row] for row in chosen]
        _run_all([trial for row in rows for trial in row], study.jobs)
        results = Results(folder, study, [group for row in rows for group in _groups(row, tests)])
        results.write()
    return results


def study_function(kind: type[StudyConfig]) -> Callable[..., Results]:
    """Return a model's public `study`."""

    @borrowed_generators()
    def study(
        config: PathLike | Keys, *, overrides: Overrides | None = None, **parts: object
    ) -> Results:
        """Train and score every model under every condition, and return the tables.

        `config` is a YAML file, the name of a recipe, or a mapping of a study's keys. Any keyword
        argument of `train` may be given here for every run, or among a model's or condition's keys.
        """
        return run_study(kind.of(config, overrides, parts))

    return study


def print_study(study: StudyConfig) -> None:
    results = run_study(study)
    print(results)
    print(f"study.md, study.csv and study.png are in {results.folder}")


def _with_best_rates(study: StudyConfig, cells: Sequence[Cell]) -> list[list[Trial]]:
    """Run the first seed at every learning rate. Return each cell's trials at its best rate."""
    rates: Sequence[float | None] = study.learning_rates or [None]
    first, *others = dict.fromkeys(study.seeds)
    tried = [[Trial.place(study, cell, first, lr) for lr in rates] for cell in cells]
    _run_all([trial for row in tried for trial in row], study.jobs)
    chosen = []
    for row in tried:
        lr, best = max(zip(rates, row, strict=True), key=lambda p: p[1].result()["validation"])
        chosen.append([best, *(Trial.place(study, best.cell, seed, lr) for seed in others)])
    return chosen


def _groups(seeds: Sequence[Trial], tests: Mapping[str, Keys]) -> list[Group]:
    cell = seeds[0].cell
    lr = seeds[0].plan.config.optimizer.lr
    folders = {trial.plan.config.seed: trial.folder for trial in seeds}
    return [
        Group(cell.condition, cell.model, name, lr, folders, [t.scores(test) for t in seeds])
        for name, test in [(CLEAN, None), *tests.items()]
    ]


def _run_all(trials: Sequence[Trial], jobs: int) -> None:
    waiting = [trial for trial in trials if not trial.is_done()]
    note(f"study: {len(waiting)} runs to go, {len(trials) - len(waiting)} done")
    if jobs == 1 or len(waiting) < 2:
        for trial in waiting:
            trial.run()
        return
    threads = max(1, torch.get_num_threads() // jobs)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    try:
        with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (threads,)) as pool:
            list(pool.map(Trial.run, waiting))
    except BrokenProcessPool as error:
        raise DiscretaError(
            "a job's process died. If it ran out of memory, lower jobs. "
            "A script must start its study under `if __name__ == '__main__':`"
        ) from error
