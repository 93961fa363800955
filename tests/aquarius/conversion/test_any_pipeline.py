import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from aquarius import stand_ins
from safetensors.torch import load_file
from support import TINY_DDPM, last_checkpoint

from discreta.aquarius.conversion import paging, room
from discreta.aquarius.conversion.comparison import psnr
from discreta.aquarius.conversion.recording import Recorded, recording
from discreta.aquarius.conversion.replaying import ReplayTask
from discreta.aquarius.conversion.verdict import verdict
from discreta.aquarius.lowbit.fitting import rounded
from discreta.aquarius.pipeline.stock import denoiser_of, draw
from discreta.aquarius.serving.painters import open_painter
from discreta.aquarius.serving.studio import Studio
from discreta.files import read_json
from discreta.tensor_file import TensorFormat
from discreta.training.logs import read_rows

QUICK = ["device=cpu", "teacher.steps=2", "evaluation.backend=dense", "evaluation.count=2"]
QUICK += ["conversion.samples=12", "conversion.calibration=32"]
TEXT = ["--prompts", "prompts.txt", "data.image_size=16"]


class Killed(BaseException):
    pass


def killed_at(monkeypatch, owner, method, survived, only=lambda *_: True):
    own, calls = getattr(owner, method), count()

    def dying(*args, **kwargs):
        if only(*args) and next(calls) == survived:
            raise Killed
        return own(*args, **kwargs)

    monkeypatch.setattr(owner, method, dying)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("*.safetensors")}


@pytest.mark.parametrize(("family", "db"), [("sdxl", 0.5), ("flux", 2), ("sd3", 2), ("pixart", 2)])
def test_a_pipeline_beats_plain_rounding_and_opens_everywhere(family, db, cli):
    teacher = getattr(stand_ins, family)()
    teacher.save_pretrained("source")
    Path("prompts.txt").write_text("a cat\nthe sea\na red bus\ntwo boats\nsnow\nmy hut\nold elk")
    words = ["aquarius", "convert", "source", "--out", "run", *TEXT, *QUICK, "train.steps=1"]
    # A UNet's convolutions need many more examples, and only the benchmark can afford enough.
    words += ["conversion.samples=32", "conversion.calibration=160"] * (family == "sdxl")
    status, printed, error = cli(*words)
    assert (status, "dB from the teacher's" in printed) == (0, True), error
    assert len(cli("aquarius", "sample", "run", "a dog", "--steps", 2)[1].split()) == 1

    def pictures(pipeline):
        return draw(pipeline, ["a dog"] * 4, range(4), num_inference_steps=2, height=16, width=16)

    absent = {name: None for name, part in teacher.components.items() if part is None}
    student = diffusers.DiffusionPipeline.from_pretrained("run/model", **absent)
    assert type(student) is type(teacher)
    wanted = pictures(teacher)
    for name in denoiser_of(student).file.blueprint.layers:
        weight = denoiser_of(teacher).get_submodule(name).weight
        weight.data = rounded(weight, "ternary", 128).dequantize()
    assert psnr(pictures(student), wanted) > psnr(pictures(teacher), wanted) + db


def validation_losses(run):
    return [row["val_loss"] for row in read_rows(Path(run)) if row.get("val_loss")]


def test_training_lowers_the_error_of_a_plain_rounding_on_calls_that_were_held_out(cli):
    stand_ins.dit().save_pretrained("source")
    keys = ["conversion.samples=64", "conversion.calibration=0"]
    keys += ["train.steps=40", "train.eval_every=4"]
    assert cli("aquarius", "convert", "source", *QUICK, *keys, "--out", "run")[0] == 0
    first, *_, last = validation_losses("run")
    assert last < 0.9 * first


def test_a_conversion_that_is_killed_twice_ends_with_the_same_bits(cli, monkeypatch):
    stand_ins.dit().save_pretrained("source")
    words = ["aquarius", "convert", "source", *QUICK, "train.steps=4", "train.eval_every=2"]
    assert cli(*words, "--out", "whole")[0] == 0
    words += ["--out", "run"]
    killed_at(monkeypatch, TensorFormat, "write", 9, lambda _, path, *__: "blocks" in path.parts)
    with pytest.raises(Killed):
        cli(*words)
    kept = stamps("run/teacher/calls")
    assert len(stamps("run/teacher/blocks")) == 9
    killed_at(monkeypatch, ReplayTask, "before_step", 3)
    with pytest.raises(Killed):
        cli(*words)
    assert "cannot be cut" in cli(*words, "train.accumulation=4")[2]
    assert "at step 2" in cli(*words)[2]
    assert stamps("run/teacher/calls") == kept
    whole, halves = (last_checkpoint(Path(run)).parts["model"] for run in ("whole", "run"))
    assert all(torch.equal(whole[key], halves[key]) for key in whole)
    assert validation_losses("run") == validation_losses("whole")

    studio = Studio(open_painter("run", "dense", "cpu"))
    request = studio.accept(studio.first_form | {"prompt": "1", "steps": 2, "count": 2})
    assert len(set(studio.draw(request, lambda *_: None))) == 2
    assert "packed already" in cli("aquarius", "convert", "run/model", "--out", "again")[2]


def test_a_training_that_does_harm_leaves_the_rounded_pipeline(cli):
    stand_ins.dit().save_pretrained("source")
    keys = ["train.steps=2", "optimizer.lr=0.3", "optimizer.warmup_steps=0"]
    printed = cli("aquarius", "convert", "source", "--out", "run", *QUICK, *keys)[1]
    assert "it is the rounded model" in printed
    files = "run/model/transformer/unet.safetensors", "run/teacher/rounded.safetensors"
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_denoiser_that_crowds_the_device_stays_on_disk_and_ends_the_same(
    device, cli, monkeypatch
):
    stand_ins.dit().save_pretrained("source")
    words = ["aquarius", "convert", "source", *QUICK, "train.steps=0", f"device={device}"]
    words += ["model.gradient_checkpointing=true"]
    assert "stay on disk" not in cli(*words, "--out", "held")[2]
    monkeypatch.setattr(paging, "total_memory", lambda _: 1000)
    status, _, error = cli(*words, "--out", "paged")
    assert (status, error.count("stay on disk")) == (0, 3), error  # to draw, round and compare
    runs = Path("held"), Path("paged")
    held, paged = (read_json(run / "report/metrics.json")["rounded_psnr"] for run in runs)
    assert paged == (held if device == "cpu" else pytest.approx(held, abs=2))
    held, paged = (sorted(path.relative_to(run) for path in run.rglob("*")) for run in runs)
    assert held == paged


def test_what_cannot_work_is_said_before_the_work_and_leaves_the_folder_free(cli, monkeypatch):
    stand_ins.dit().save_pretrained("source")
    Path("classes.txt").write_text("1\n" * 20 + "zebra")
    words = ["aquarius", "convert", "source", "--out", "run", *QUICK]
    assert "has no use" in cli(*words, "sampling.solver=ddim")[2]
    assert "takes no height" in cli(*words, "data.image_size=32")[2]
    assert "none named 'zebra'" in cli(*words, "--prompts", "classes.txt")[2]
    monkeypatch.setattr(room, "total_memory", lambda _: 4_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.warns(match="the training will need"):
        assert "lower conversion.samples" in cli(*words)[2]
    assert not Path("run/conversion.json").exists()


@pytest.mark.parametrize("name", ["FlowMatchEulerDiscreteScheduler", "EDMEulerScheduler"])
def test_a_ddpm_pipeline_keeps_a_scheduler_of_another_process(name, cli):
    torch.manual_seed(0)
    teacher = diffusers.DDPMPipeline(diffusers.UNet2DModel(**TINY_DDPM), getattr(diffusers, name)())
    teacher.save_pretrained("source")
    keys = [*QUICK, "conversion.calibration=0", "conversion.samples=2", "train.steps=0"]
    assert cli("aquarius", "convert", "source", "--out", "run", *keys)[0] == 0
    student = diffusers.DiffusionPipeline.from_pretrained("run/model")
    assert type(student.scheduler).__name__ == name
    teacher.scheduler.set_timesteps(2)
    seen = [call.args[1] for call in Recorded([Path("run/teacher/calls/0000000.safetensors")])]
    assert np.array_equal(seen, teacher.scheduler.timesteps)


def test_recorded_calls_give_their_outputs_again_and_store_the_text_once():
    pipeline = stand_ins.sdxl()
    with recording(pipeline.unet, path := Path("calls.safetensors")):
        draw(pipeline, ["a cat", "the sea"], range(2), num_inference_steps=3)
    calls = Recorded([path])
    for index in range(3):
        call, output = calls.with_output(index, torch.device("cpu"))
        torch.testing.assert_close(call.run(pipeline.unet), output)
    text = call.kwargs["encoder_hidden_states"]
    assert path.stat().st_size < 2 * text.nbytes + 6 * output.nbytes


@pytest.mark.parametrize(
    ("figures", "usable", "words"),
    [
        ({"step": 0, "rounded_psnr": 25}, True, "25.0 dB from the teacher's"),
        ({"step": 0, "rounded_psnr": 12}, False, "leave out train.steps=0"),
        ({"step": 1, "rounded_psnr": 30, "student_psnr": 25}, True, "at 30.0 dB"),
        ({"step": 1, "rounded_psnr": 12, "student_psnr": 11}, False, "is the rounded model"),
        # 10 doublings gained 5 dB, so the 1 dB that is missing takes 2 more.
        ({"step": 1023, "rounded_psnr": 14, "student_psnr": 19}, False, "train.steps=4100,"),
        ({"step": 1023, "rounded_psnr": 11, "student_psnr": 12}, False, "too little to tell"),
    ],
)
def test_the_verdict_names_a_budget_only_where_the_run_s_own_gain_supports_one(
    figures, usable, words
):
    kept = "student" if figures.get("student_psnr", 0) > figures["rounded_psnr"] else "rounded"
    found = verdict({"count": 8, "unrelated_psnr": 10, "kept": kept} | figures, 8)
    assert (found["usable"], words in found["verdict"]) == (usable, True)
