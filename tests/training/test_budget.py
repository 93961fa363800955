"""`train.minutes`, on a clock that only the steps move."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from support import aquarius_config, didicm_config, last_checkpoint

from discreta import DiscretaError, aquarius, didicm
from discreta.aquarius.run.workflow import fit as fit_aquarius
from discreta.didicm.run.workflow import fit as fit_didicm
from discreta.errors import StoppedError
from discreta.training import budget
from discreta.training.checkpoints import Checkpoints
from discreta.training.logs import read_rows
from discreta.training.loop import Trainer

MINUTE = {"train.minutes": 1}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A step takes `pace` seconds, but a trainer's first takes an hour, as if it compiled."""
    clock, optimize = SimpleNamespace(now=0, pace=15, steps=0, stop_at=None), Trainer._optimize

    def ticking(trainer, *arguments):
        clock.now += clock.pace if trainer.progress.step else 3600
        clock.steps += 1
        if clock.steps == clock.stop_at:
            os.kill(os.getpid(), signal.SIGINT)
        optimize(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_optimize", ticking)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def contents(run):
    """Return the run's files. safetensors writes its metadata in any order, so that is parsed."""
    found = {path.relative_to(run): path.read_bytes() for path in run.glob("[!.]*.*")}
    for path in run.rglob("*.safetensors"):
        with safe_open(path, "np") as file:
            tensors = {key: file.get_tensor(key).tobytes() for key in file.keys()}  # noqa: SIM118
            found[path.relative_to(run)] = file.metadata(), tensors
    return found


def recorded_steps(run):
    return didicm.Config.load(run / "config.yaml").train.steps


@pytest.mark.parametrize(
    ("fit", "config"), [(fit_didicm, didicm_config), (fit_aquarius, aquarius_config)]
)
def test_a_budget_gives_the_run_of_the_steps_that_fit_in_it(fit, config, classes):
    timed = contents(fit(config("run", classes, MINUTE))[0].rename("timed"))
    counted = contents(fit(config("run", classes, {"train.steps": 4}))[0])
    records = [json.loads(files.pop(Path("run.json"))) for files in (timed, counted)]
    assert records[0] == records[1] | {"budget": {"minutes": 1, "steps": 4}}
    assert len(timed) >= 4
    assert timed == counted


def test_a_resume_keeps_the_count_on_a_faster_machine_and_scales_it_to_a_new_budget(clock, classes):
    unbroken = fit_didicm(didicm_config("unbroken", classes, MINUTE))[0]
    clock.stop_at = 2 * clock.steps - 2
    with pytest.raises(StoppedError, match="saved at step 2"):
        fit_didicm(didicm_config("run", classes, MINUTE))
    clock.pace, clock.steps, clock.stop_at = 1, 0, None
    run = fit_didicm(didicm_config("run", classes, MINUTE))[0]
    assert (clock.steps, recorded_steps(run)) == (2, 4)
    found, expected = (last_checkpoint(r).parts for r in (run, unbroken))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    fit_didicm(didicm_config("run", classes, {"train.minutes": 1.5}))
    assert recorded_steps(run) == read_rows(run)[-1]["step"] == 6
    with pytest.raises(DiscretaError, match="already at step 6"):
        fit_didicm(didicm_config("run", classes, MINUTE))


def test_a_run_that_is_stopped_while_it_is_timed_is_timed_anew(clock, classes):
    clock.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        fit_didicm(didicm_config("run", classes, MINUTE))
    assert Checkpoints(Path("run")).steps() == []
    clock.pace = 600  # not even one step fits
    assert recorded_steps(fit_didicm(didicm_config("run", classes, MINUTE))[0]) == 1


def test_a_run_that_began_with_steps_refuses_a_budget(classes):
    before = contents(run := fit_didicm(didicm_config("run", classes, {"train.steps": 1}))[0])
    with pytest.raises(DiscretaError, match="began without a time budget"):
        fit_didicm(didicm_config("run", classes, MINUTE))
    assert contents(run) == before


@pytest.mark.parametrize("other", ["steps", "epochs"])
def test_minutes_exclude_the_other_lengths_and_replace_a_recipe_s(other):
    with pytest.raises(DiscretaError, match=f"train.{other} or train.minutes, not both"):
        aquarius.Config(train={other: 1, "minutes": 1})
    Path("mine.yaml").write_text(f"train.{other}: 5")
    assert aquarius.Config.load("mine.yaml", ["train.minutes=2"]).train.lengths == ["train.minutes"]
