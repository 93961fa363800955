"""No command loses its work to a closed pipe or a bad output, or touches a user's own files."""

import shutil
from pathlib import Path

import pytest
from kill_and_resume import command
from PIL import Image
from support import status_with_output_to

from discreta import DiscretaError
from discreta.aquarius import AquariusPipeline

PROMPT = "a photo of a 01"


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("model", ["didicm", "aquarius"])
def test_training_finishes_when_nobody_reads_its_output(model):
    assert status_with_output_to("closed pipe", *command(model, Path("run"), 2)) == 0
    assert Path("run/report/metrics.json").is_file()


def test_sampling_finishes_when_nobody_reads_its_output(aquarius_run):
    arguments = ["aquarius", "sample", aquarius_run, "a", "a", "a", "--batch-size", 1]
    assert status_with_output_to("closed pipe", *arguments) == 0
    assert len(files_under("samples")) == 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_results_that_do_not_fit_on_the_disk_are_an_error(didicm_run, classes):
    assert status_with_output_to("/dev/full", "didicm", "predict", didicm_run, classes) == 2


@pytest.mark.parametrize(
    ("model", "picture"), [("didicm", "trajectories.png"), ("aquarius", "samples.png")]
)
def test_eval_replaces_an_earlier_report_and_nothing_else(model, picture, cli, request):
    run = request.getfixturevalue(f"{model}_run")
    for name in ("report.html", "metrics.json", picture):
        Path(shutil.copytree(run / "report", name), name).write_text("mine")
        before = files_under(name)
        status, _, error = cli(model, "eval", run, "--out", name)
        assert (status, files_under(name)) == (2, before)
        assert f"{name}/{name}" in error
    assert cli(model, "eval", run, "--out", shutil.copytree(run / "report", "earlier"))[0] == 0


def test_a_study_overwrites_no_table_of_the_user_s(classes, cli):
    Path("study.csv").write_text("mine")
    Path("study.yaml").write_text(f"{{base: {{data.path: {classes}}}, models: {{ours: null}}}}")
    status, _, error = cli(
        "didicm", "study", "--config", "study.yaml", "output_dir=.", "base.train.steps=1"
    )
    assert (status, Path("study.csv").read_text()) == (2, "mine")
    assert "study.csv" in error


def test_a_pipeline_is_not_saved_over_another_model_s_encoder(aquarius_run):
    Path("theirs/text_encoder").mkdir(parents=True)
    Path("theirs/text_encoder/pytorch_model.bin").write_text("mine")
    before = files_under("theirs")
    with pytest.raises(DiscretaError, match="theirs/text_encoder"):
        AquariusPipeline.from_pretrained(aquarius_run, "dense").save_pretrained("theirs")
    assert files_under("theirs") == before


@pytest.mark.parametrize(
    "line",
    [
        "didicm train output_dir=file/out model.backbone=didirn8 data.path=.",
        "didicm import nowhere --out file/out",
        "aquarius train output_dir=file/out data.path=. text.encoder=seeded",
        "aquarius sample nowhere a --out file/out",
        "aquarius eval . --out file/out",
        "aquarius pack nowhere --out file/out",
        "aquarius import nowhere --out file/out",
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_any_input_is_read(line, cli):
    Path("file").write_text("mine")
    status, _, error = cli(*line.split())
    assert status == 2
    assert "cannot write there" in error


def test_sample_that_is_stopped_leaves_the_finished_pictures(aquarius_run, cli, monkeypatch):
    calls, call = [], AquariusPipeline.__call__

    def interrupted(*arguments, **options):
        if calls:
            raise KeyboardInterrupt
        calls.append(call(*arguments, **options))
        return calls[-1]

    monkeypatch.setattr(AquariusPipeline, "__call__", interrupted)
    status, out, _ = cli("aquarius", "sample", aquarius_run, *[PROMPT] * 3, "--batch-size", 2)
    assert status == 130
    assert [Image.open(path).size for path in out.split()] == [(8, 8)] * 2


def test_a_huge_picture_is_announced_with_an_estimate_before_its_first_step(
    aquarius_run, cli, monkeypatch
):
    call = AquariusPipeline.__call__

    def interrupted(pipeline, prompts, height, width, **options):
        if height == 4096:
            raise KeyboardInterrupt
        return call(pipeline, prompts, height, width, **options)

    monkeypatch.setattr(AquariusPipeline, "__call__", interrupted)
    error = cli("aquarius", "sample", aquarius_run, PROMPT, "--height", 4096, "--width", 4096)[2]
    assert "sampling at 4096 x 4096 px will take roughly" in error
