"""A budget of time, `train.minutes`, turned into a number of steps before the first is taken."""

import copy
import gc
import time
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import torch

from discreta.console import duration, note
from discreta.training.config import RunConfig
from discreta.training.loop import Trainer
from discreta.training.run_folder import amend_record
from discreta.training.supplied import independent_copy
from discreta.training.task import Task
from discreta.training.world import World

_TRIAL_SHARE = 0.05
_LONGEST_TRIAL_SECONDS = 30
_WARM_UP_STEPS = 2
_FEWEST_TIMED_STEPS = 3
_ENDLESS = 2**40

C = TypeVar("C", bound=RunConfig)


def fitted_to_budget(task: Task, config: C, world: World, run: Path) -> C:
    """Return `config` with the steps that fit in `train.minutes` in its place, and record it.

    A copy of the model takes the timed steps, so the run is the one that `train.steps` gives.
    """
    minutes = config.train.minutes
    assert minutes is not None
    note(f"timing some steps, to fit the run to train.minutes={minutes:g}")
    stand_in = copy.copy(task)
    stand_in.model = independent_copy("the model", task.model)
    trial = Trainer(stand_in, config.updated({"train.steps": _ENDLESS}), world, run)
    pace = _seconds_a_step(trial, min(_TRIAL_SHARE * 60 * minutes, _LONGEST_TRIAL_SECONDS))
    del stand_in, trial
    gc.collect()  # a sharded model's parts refer to each other, and the run needs their memory
    steps = max(1, round(60 * minutes / pace))
    note(f"a step takes {pace:.3g} s, so train.steps={steps} takes {duration(steps * pace)}")
    config = config.updated({"train.steps": steps})
    world.on_first(lambda: amend_record(run, config, budget={"minutes": minutes, "steps": steps}))
    return config


def _seconds_a_step(trial: Trainer, seconds: float) -> float:
    """Return the mean time of the steps that fill `seconds`, on the slowest rank."""
    world, timed = trial.world, 0
    with closing(trial.take_steps()) as steps:
        # The first steps allocate and compile, while each worker loads two batches ahead.
        for _ in range(_WARM_UP_STEPS + 2 * trial.workers):
            next(steps)
        start = _once_idle(world.device)
        while timed < _FEWEST_TIMED_STEPS or world.largest(time.perf_counter() < start + seconds):
            next(steps)
            timed += 1
        return max(world.gather(_once_idle(world.device) - start)) / timed


def _once_idle(device: torch.device) -> float:
    """Return the time at which the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
