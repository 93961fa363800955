"""Rehearsals of the two commands that are meant for a rented GPU, so that neither fails there."""

import csv
import signal
import time
from contextlib import suppress
from pathlib import Path

import gpu_check
import gpu_paper
import psutil
import pytest
import simulated_cuda
from gpu_check import Part, Stage

from discreta.didicm.run.study import Study
from discreta.errors import DiscretaError
from discreta.training.loop import Trainer

only_simulated = pytest.mark.skipif(not simulated_cuda.is_installed(), reason="is a rehearsal")
HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"]).pid)
time.sleep(600)
"""


def test_the_check_goes_on_after_a_part_that_fails_and_one_that_hangs(monkeypatch):
    finish = gpu_check._finish

    def once_it_has_started(process, folder, limit):  # however busy the machine is
        while process.poll() is None and not (folder / "part.log").read_text().endswith("\n"):
            time.sleep(0.02)
        finish(process, folder, 0.2 if folder.name == "hangs" else limit)

    monkeypatch.setattr(gpu_check, "_finish", once_it_has_started)
    measures = """open("rows.jsonl", "w").write('["Speed", {"ms": 7}]'); raise MemoryError"""
    stages = [
        Stage([Part("fails", ["-c", measures])], 1),
        Stage([Part("hangs", ["-c", HANGS])], 1),
        Stage([Part("passes", ["-c", ""])], 1),
    ]
    Path("heading.md").write_text("# A GPU")
    gpu_check.run_stages(stages, Path(), 600)
    results = Path("results.md").read_text()
    for line in ("| fails | failed |", "| hangs | out of time |", "| passes | passed |", "| 7 |"):
        assert line in results
    with suppress(psutil.NoSuchProcess):
        left, end = psutil.Process(int(Path("hangs/part.log").read_text())), time.monotonic() + 60
        while left.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < end, "the part's own process lives on"
            time.sleep(0.02)


@pytest.mark.cuda
@only_simulated
def test_the_check_fills_every_table():
    gpu_check.main(["--tiny", "--minutes", "120"])
    results = Path("runs/gpu-rehearsal/results.md").read_text()
    for backend in ("dense", "int4", "unpack", "w2a8"):
        assert results.count(f"| `{backend}` |") == 2 + 4 + 1  # memory, steps and a picture
    assert "| didicm | `top1` |" in results
    assert "| aquarius | `prompt_agreement` |" in results
    assert "| Passed | Failed | Skipped |\n|---|---|---|\n| 14 | 0 | 0 |" in results


@pytest.mark.parametrize(
    ("affordable", "depth", "epochs", "seeds"),
    [(1300, 50, 600, [0, 1]), (150, 50, 150, [0]), (90, 18, 180, [0]), (2, 18, 4, [0])],
)
def test_the_comparison_takes_the_largest_scale_that_fits(affordable, depth, epochs, seeds):
    def pace(config):
        return 2 if config.model.backbone.endswith("50") else 1

    recipe = Study.load("study_low_resolution")
    config = next(recipe.cells()).config
    an_epoch = 3 * 2 * len(gpu_paper.make_plan(config).splits.train) / config.train.batch_size
    study = gpu_paper.fitted(recipe, [], (affordable + 0.1) * an_epoch / 0.75, pace)
    found = [(cell.config.model.backbone, cell.config.train.epochs) for cell in study.cells()]
    assert found == [(f"{family}{depth}", epochs) for family in ("didirn", "didirn", "resnet")]
    assert study.seeds == seeds
    with pytest.raises(DiscretaError, match="not one epoch fits"):
        gpu_paper.fitted(recipe, [], an_epoch / 10, pace)


@pytest.mark.cuda
@only_simulated
def test_the_comparison_goes_on_in_a_second_piece(classes, monkeypatch, capsys):
    base = ["data.image_size=8", "train.batch_size=6", "train.epochs=2", "train.workers=0"]
    base += ["train.eval_every=9", "train.checkpoint_every=9", "sampler.steps=1"]
    models = [f"{name}.model.backbone=didirn8" for name in ("DiDiRN", "same stem")]
    models += ["stock ResNet.model.backbone=test_resnet"]
    keys = [*(f"base.{key}" for key in base), *(f"models.{key}" for key in models), "seeds=[0]"]
    optimize = Trainer._optimize

    def until_the_time_is_up(trainer, *arguments):
        if trainer.run.name.startswith("same-stem") and trainer.progress.step == 0:
            signal.raise_signal(signal.SIGINT)
        optimize(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_optimize", until_the_time_is_up)
    monkeypatch.setattr(gpu_paper, "TIMED_STEPS", 1)
    gpu_paper.main([str(classes), *keys])
    assert "this piece is over" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        gpu_paper.main([str(classes), *keys, "--minutes", "31"])
    gpu_paper.main([str(classes), *keys])
    assert "at step 1 of" in capsys.readouterr().err
    rows = csv.DictReader(Path("runs/gpu-paper/study.csv").read_text().splitlines())
    assert {row["model"] for row in rows} == {"DiDiRN", "same stem", "stock ResNet"}
