import json
import math
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import DEVICES, aquarius_config, didicm_config, flip_bit, last_checkpoint

from discreta import DiscretaError
from discreta.aquarius.run import workflow as aquarius
from discreta.aquarius.run.task import DiffusionTask
from discreta.didicm import Classifier
from discreta.didicm.run import workflow as didicm
from discreta.didicm.run.task import ClassifierTask
from discreta.errors import StoppedError
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.config import OptimizerSection
from discreta.training.logs import read_rows
from discreta.training.loop import Trainer
from discreta.training.optimizers import WarmupCosine

MODELS = {"didicm": (didicm.fit, didicm_config), "aquarius": (aquarius.fit, aquarius_config)}


@pytest.fixture(params=list(MODELS))
def fit(request, classes):
    run, config = MODELS[request.param]
    return lambda folder, keys=None, data=classes: run(config(folder, data, keys))[0]


@pytest.fixture
def fit_didicm(classes):
    return lambda folder, keys=None: didicm.fit(didicm_config(folder, classes, keys))[0]


def before_step(monkeypatch, step, action):
    optimize = Trainer._optimize

    def wrapped(trainer, *arguments):
        if trainer.progress.step == step - 1:
            action(trainer)
        optimize(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_optimize", wrapped)


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "muon"])
def test_a_signal_saves_and_the_resumed_run_is_the_unbroken_one(
    fit, monkeypatch, optimizer, device
):
    keys = {"train.steps": 6, "train.log_every": 2, "optimizer.name": optimizer, "device": device}
    unbroken = fit("unbroken", keys)
    number = signal.SIGINT if optimizer == "lamb" else signal.SIGTERM
    before_step(monkeypatch, 3, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(StoppedError, match="saved at step 3"):
        fit("broken", keys)
    broken = fit("broken", {**keys, "train.workers": 2})
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 0.05, "atol": 0.02}
    for part in ["model", "average", *(["optimizer", "task"] if device == "cpu" else [])]:
        found, expected = (last_checkpoint(run).parts.get(part, {}) for run in (broken, unbroken))
        torch.testing.assert_close(found, expected, **exact)
    for found, expected in zip(read_rows(broken), read_rows(unbroken), strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], rel=exact["rtol"], abs=0)
        assert found == expected or device == "cuda"


def test_a_resume_takes_and_prints_a_new_rate_and_length(fit, capsys):
    fit("run", {"optimizer.lr": 0.002})
    run = fit("run", {"train.steps": 5, "optimizer.lr": 1e-5, "optimizer.final_lr_ratio": 1})
    assert [(row["step"], row["lr"]) for row in read_rows(run)][1:] == [(5, 1e-5)]
    assert "optimizer.lr was 0.002 and is now 1e-05" in capsys.readouterr().err


def test_another_model_or_data_set_is_refused_and_nothing_changes(fit, classes):
    run = fit("run")
    before = snapshot(run)
    other = shutil.copytree(classes, "other", ignore=shutil.ignore_patterns("3.png"))
    for keys, data in [({"data.image_size": 16}, classes), ({}, other)]:
        with pytest.raises(DiscretaError, match="cannot resume with another model or data set"):
            fit("run", keys, data)
    with pytest.raises(DiscretaError, match="already at step 4"):
        fit("run", {"train.steps": 2})
    assert snapshot(run) == before


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(fit):
    keys = {"train.checkpoint_every": 2, "train.log_every": 1}
    run = fit("run", keys)
    rows = read_rows(run)
    flip_bit(Checkpoints(run).path(4))
    with pytest.warns(UserWarning, match="step-00000004.*damaged.*step 2"):
        fit("run", keys)
    assert read_rows(run) == rows


def test_a_loss_that_is_not_finite_stops_and_keeps_the_checkpoints(fit, monkeypatch):
    before_step(
        monkeypatch, 3, lambda trainer: [p.data.fill_(math.nan) for p in trainer.model.parameters()]
    )
    with pytest.raises(DiscretaError, match="the loss is nan at step 3"):
        fit("run", {"train.checkpoint_every": 2})
    assert Checkpoints(Path("run")).steps() == [2]


@pytest.mark.parametrize(("fit", "step"), [("didicm", 2), ("aquarius", 4)], indirect=["fit"])
def test_an_evaluation_that_fails_loses_no_step_and_is_made_up_for(fit, monkeypatch, step):
    keys = {"train.eval_every": step, "train.log_every": 1}
    unbroken = fit("unbroken", keys)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        for task in (ClassifierTask, DiffusionTask):
            patch.setattr(task, "evaluate", failing_at(step, task.evaluate))
        fit("broken", keys)
    assert Checkpoints(Path("broken")).steps()[-1] == step
    broken = fit("broken", keys)
    assert read_rows(broken) == read_rows(unbroken)
    assert last_checkpoint(broken).progress == last_checkpoint(unbroken).progress
    found, expected = (load_file(next(r.glob("model/*.safetensors"))) for r in (broken, unbroken))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def failing_at(fatal_step, evaluate):
    def failing(task, model, step, history):
        if step == fatal_step:
            raise MemoryError
        return evaluate(task, model, step, history)

    return failing


def test_a_resume_from_the_best_checkpoint_knows_that_it_is_the_best(fit_didicm, monkeypatch):
    monkeypatch.setattr(ClassifierTask, "evaluate", lambda _, __, step, ___: {"val_top1": 1 / step})
    keys = {"train.eval_every": 2, "train.keep_checkpoints": 1}
    fit_didicm("run", {**keys, "train.steps": 2})
    assert Classifier.load(fit_didicm("run", {**keys, "train.steps": 6})).step == 2


def test_bf16_trains_and_evaluates_on_a_cpu(fit):
    last = read_rows(fit("run", {"train.precision": "bf16", "train.steps": 1}))[-1]
    assert math.isfinite(last.get("val_loss", last.get("val_nll")))


def test_checkpoints_that_would_not_fit_on_the_disk_are_refused_beforehand(fit, monkeypatch):
    size = Checkpoints(fit("roomy")).path(4).stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * size))
    with pytest.raises(DiscretaError, match="the checkpoints need"):
        fit("run", {"train.checkpoint_every": 1})
    assert not [*Path("run").glob("cache/*"), *Path("run").glob("checkpoints/*")]
    assert Checkpoints(fit("run")).steps() == [4]


def test_a_folder_of_other_things_is_not_taken_over(fit_didicm):
    Path("config.yaml").write_text("mine")
    with pytest.raises(DiscretaError, match="not a run's folder"):
        fit_didicm(".")
    assert Path("config.yaml").read_text() == "mine"


def test_pruning_keeps_the_newest_and_the_best_which_is_exported(fit_didicm, monkeypatch):
    monkeypatch.setattr(
        ClassifierTask, "evaluate", lambda _, __, step, ___: {"val_top1": -abs(step - 2.0)}
    )
    run = fit_didicm("run", {"train.steps": 7, "train.eval_every": 1, "train.checkpoint_every": 1})
    assert Checkpoints(run).steps() == [2, 6, 7]
    assert Classifier.load(run).step == 2


def test_the_average_follows_its_recursion(fit_didicm):
    keys = {"train.checkpoint_every": 1, "train.ema_decay": 0.25, "train.steps": 3}
    checkpoints = Checkpoints(fit_didicm("run", keys))
    before, last = (Checkpoint.read(checkpoints.path(step)) for step in (2, 3))
    expected = 0.25 * before.weights["fc.weight"] + 0.75 * last.parts["model"]["fc.weight"]
    torch.testing.assert_close(last.weights["fc.weight"], expected)


@pytest.mark.parametrize("parts", [4, 8])
def test_uneven_and_empty_accumulations_give_the_whole_batch_s_loss(captioned, parts):
    runs = [
        aquarius.fit(
            aquarius_config(f"run{n}", captioned, {"train.accumulation": n, "model.mode": "float"})
        )[0]
        for n in (1, parts)
    ]
    whole, split = (read_rows(run)[-1] for run in runs)
    assert split["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    assert split["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-4)


def test_a_short_schedule_has_a_lower_rate_only_if_that_is_asked_for():
    config = OptimizerSection(lr=2, full_lr_steps=100)
    assert [WarmupCosine.of(config, steps, 1).peak for steps in (25, 100, 400)] == [0.5, 2, 2]
    assert WarmupCosine.of(OptimizerSection(lr=2), 1, 1).peak == 2


def test_the_learning_rate_warms_up_and_then_follows_torch_s_cosine():
    schedule = WarmupCosine.of(OptimizerSection(lr=2, warmup_epochs=2, final_lr_ratio=0.1), 24, 2)
    optimizer = torch.optim.SGD([torch.zeros(1)], 2)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.2)
    assert [schedule(step) for step in range(4)] == [0.5, 1, 1.5, 2]
    for step in range(4, 24):
        assert schedule(step) == pytest.approx(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()


def test_tensorboard_gets_the_rows_and_the_run_records_its_libraries(fit_didicm):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = fit_didicm("run", {"train.tensorboard": True, "train.log_every": 2})
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [e.value for e in events] == pytest.approx([row["loss"] for row in read_rows(run)])
    assert torch.__version__.startswith(
        json.loads((run / "run.json").read_text())["libraries"]["torch"]
    )


@pytest.mark.cuda
@pytest.mark.parametrize("keys", [{"train.precision": "fp16"}, {"train.precision": "fp32"}, {}])
def test_training_on_cuda_lowers_the_loss(fit, keys):
    rows = read_rows(
        fit("run", {"device": "cuda", "train.steps": 40, "train.log_every": 10, **keys})
    )
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"]


@pytest.mark.cuda
@pytest.mark.real_gpu("compiler")
def test_a_compiled_model_trains_like_the_plain_one(fit):
    keys = {"device": "cuda", "train.precision": "fp32"}
    plain, compiled = (
        read_rows(fit(f"run{c}", {**keys, "train.compile": c})) for c in (False, True)
    )
    assert compiled[-1]["loss"] == pytest.approx(plain[-1]["loss"], rel=0.03)
