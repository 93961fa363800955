import csv
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import DEVICES, didicm_config, flip_bit, picture

from discreta.didicm.prediction.classifier import FILE_NAME
from discreta.didicm.run.task import ClassifierTask
from discreta.didicm.run.workflow import fit


@pytest.mark.parametrize("device", DEVICES)
def test_eval_prints_one_json_object_and_says_which_images(didicm_run, classes, cli, device):
    arguments = ["didicm", "eval", didicm_run, "--json", "--out", "report", "--device", device]
    metrics = json.loads(cli(*arguments)[1])
    assert (metrics["split"], metrics["count"], metrics["top1"], metrics["nfe"]) == (
        "validation",
        6,
        1,
        8,
    )
    with pytest.warns(UserWarning, match="another sampler"):
        metrics = json.loads(
            cli(*arguments, "--data", classes, "--sampler", "cl", "--solver", "euler")[1]
        )
    assert (metrics["count"], metrics["left_out"]) == (6, 54)
    assert np.isfinite(metrics["nll"])


def test_the_report_is_self_contained_and_shows_names_as_typed(didicm_run):
    page = (didicm_run / "report" / "report.html").read_text()
    assert "<td>&lt;b&gt;x</td>" in page
    assert "<b>x" not in page
    assert page.count("<img") == page.count('src="data:image/png') == 5
    assert "Top-5" not in page


def test_predict_gives_a_table_json_and_csv(didicm_run, classes, cli):
    arguments = ["didicm", "predict", didicm_run, classes / "=A1", classes / "01" / "3.png"]
    entries = json.loads(cli(*arguments, "--json")[1])
    assert [entry["label"] for entry in entries] == ["=A1"] * 20 + ["01"]
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--csv")[1])))
    assert [row["label"] for row in rows] == ["'=A1"] * 20 + ["01"]
    assert [float(row["probability"]) for row in rows] == [e["probability"] for e in entries]
    assert len(cli(*arguments)[1].splitlines()) == 22


@pytest.mark.parametrize("batch_size", [1, 3])
def test_predict_classifies_the_good_files_and_names_the_bad(didicm_run, classes, cli, batch_size):
    Path("empty.png").touch()
    paths = ["empty.png", classes / "=A1" / "0.png", "gone.png", "empty.png", classes / "01"]
    arguments = [didicm_run, *paths, "--json", "--batch-size", batch_size]
    status, out, error = cli("didicm", "predict", *arguments)
    entries = json.loads(out)
    assert status == 2
    assert [entry["label"] for entry in entries] == ["=A1"] + ["01"] * 20
    assert all(Path(entry["path"]).parent.name == entry["label"] for entry in entries)
    assert "empty.png" in error
    assert "gone.png" in error


def test_the_summary_says_which_checkpoint_was_exported(classes, cli, monkeypatch):
    monkeypatch.setattr(ClassifierTask, "evaluate", lambda _, __, step, ___: {"val_top1": 1 / step})
    keys = {"train.eval_every": 2, "model.objective": "cross_entropy"}
    Path("mine.yaml").write_text(didicm_config("run", classes, keys).to_yaml())
    assert "the checkpoint of step 2 of 4" in cli("didicm", "train", "--config", "mine.yaml")[1]


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_model_exits_2_and_is_named(didicm_run, classes, cli, damage):
    file = Path(shutil.copytree(didicm_run / "model", "model"), FILE_NAME)
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-9])
    else:
        flip_bit(file)
    status, _, error = cli("didicm", "predict", "model", classes)
    assert status == 2
    assert FILE_NAME in error


def test_eval_of_a_model_that_is_read_only_reports_elsewhere(didicm_run, classes, cli, monkeypatch):
    model = Path(shutil.copytree(didicm_run / "model", "shared"))
    files = sorted(model.iterdir())
    monkeypatch.setattr(os, "access", lambda path, _: Path(path) != model)  # root may write anyway
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    status, out, _ = cli("didicm", "eval", model, "--data", classes)
    assert status == 0
    assert "54 images that the model has learned from, or copies of them, were left out" in out
    assert Path(out.rpartition("report: ")[2].strip()).is_file()
    assert sorted(model.iterdir()) == files


def test_changed_data_cannot_pass_for_the_validation_split(classes, cli):
    data = Path(shutil.copytree(classes, "data"))
    run, _ = fit(didicm_config("run", data))
    (data / "01" / "0.png").unlink()
    assert "has changed since training" in cli("didicm", "eval", run)[2]


def test_eval_warns_of_a_class_that_is_never_predicted(didicm_run, cli):
    data = Path("data")
    for channel, name in enumerate(["<b>x", "01"]):  # "01" has the colour of "=A1" here
        (data / name).mkdir(parents=True)
        picture(99, channel=channel).save(data / name / "0.png")
    with pytest.warns(UserWarning, match="never predicts '01'"):
        assert cli("didicm", "eval", didicm_run, "--data", data, "--out", "report")[0] == 0
    assert "label: 01\nmodel: =A1" in Path("report/report.html").read_text()
