import csv
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import DEVICES, didicm_config, flip_bit, picture

from discreta import DiscretaError, didicm
from discreta.didicm.classifier import FILE_NAME
from discreta.training.logs import read_rows


@pytest.mark.parametrize("device", DEVICES)
def test_a_moved_model_predicts_paths_pictures_and_arrays_alike(didicm_run, classes, device):
    classifier = didicm.Classifier.load(shutil.copytree(didicm_run / "model", "moved"), device)
    paths = [classes / name / "0.png" for name in classifier.classes]
    probs = classifier.predict_proba(paths)
    assert classifier.predict(paths) == classifier.classes == ["01", "<b>x", "=A1"]
    assert probs.sum(1) == pytest.approx(1, abs=1e-5)
    for form in ([Image.open(p) for p in paths], np.stack([Image.open(p) for p in paths])):
        assert np.array_equal(classifier.predict_proba(form), probs)
    assert [found[0] for found in classifier.predict_sets(paths, 0.99)] == classifier.classes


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
    assert metrics["count"] == 60
    assert np.isfinite(metrics["nll"])


def test_the_report_is_self_contained_and_shows_names_as_typed(didicm_run):
    page = (didicm_run / "report" / "report.html").read_text()
    assert "<td>&lt;b&gt;x</td>" in page
    assert "<b>" not in page
    assert page.count("<img") == page.count('src="data:image/png') == 4


def test_predict_gives_a_table_json_and_csv(didicm_run, classes, cli):
    arguments = ["didicm", "predict", didicm_run, classes / "=A1", classes / "01" / "3.png"]
    entries = json.loads(cli(*arguments, "--json")[1])
    assert [entry["label"] for entry in entries] == ["=A1"] * 20 + ["01"]
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--csv")[1])))
    assert [row["label"] for row in rows] == ["'=A1"] * 20 + ["01"]
    assert [float(row["probability"]) for row in rows] == [e["probability"] for e in entries]
    assert len(cli(*arguments)[1].splitlines()) == 22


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


def test_eval_of_a_model_that_is_read_only_reports_elsewhere(didicm_run, cli, monkeypatch):
    model = Path(shutil.copytree(didicm_run / "model", "shared"))
    monkeypatch.setattr(os, "access", lambda path, _: Path(path) != model)  # root may write anyway
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    status, out, _ = cli("didicm", "eval", model)
    assert status == 0
    assert Path(out.rpartition("report: ")[2].strip()).is_file()
    assert [path.name for path in model.iterdir()] == [FILE_NAME]


def test_changed_data_cannot_pass_for_the_validation_split(classes, cli):
    data = Path(shutil.copytree(classes, "data"))
    run, _ = didicm.workflow.fit(didicm_config("run", data))
    (data / "01" / "0.png").unlink()
    assert "has changed since training" in cli("didicm", "eval", run)[2]


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.label = torch.nn.Linear(3, 2), torch.nn.Embedding(2, 2)

    def forward(self, images, label, total_noise):
        logits = (self.image(images.mean((2, 3))) + 0.1 * self.label(label)) / (
            1 + total_noise[:, None]
        )
        return logits - logits.gather(1, label[:, None])


def test_a_user_s_own_data_set_and_network_train_and_load():
    data = [(np.asarray(picture(i, channel=i % 2)), ["red", "green"][i % 2]) for i in range(20)]
    config = didicm_config("run", None, {"train.steps": 40, "optimizer.lr": 0.05})
    run = didicm.train(config, train_data=data, network=Tiny())
    assert didicm.Classifier.load(run, network=Tiny()).predict([x for x, _ in data[:2]]) == [
        "red",
        "green",
    ]
    with pytest.raises(DiscretaError, match="pass network="):
        didicm.Classifier.load(run)


def losses(name, data, keys):
    """Return each step's loss. 48 images train, so an epoch has four steps."""
    common = {"train.steps": 8, "train.batch_size": 12, "train.log_every": 1}
    run, _ = didicm.workflow.fit(didicm_config(name, data, {**common, **keys}))
    return [row["loss"] for row in read_rows(run)]


@pytest.mark.parametrize(
    "keys",
    [
        {"model.dropout": 0},
        {"diffusion.label_mix": 0},
        {"model.objective": "cross_entropy", "model.dropout": 0.5},
    ],
    ids=["importance sampling ends", "dropout begins", "the baseline's dropout begins"],
)
def test_training_changes_exactly_when_the_early_epochs_end(classes, keys):
    short, long = (losses(f"run{n}", classes, {**keys, "train.early_epochs": n}) for n in (1, 2))
    assert short[:4] == long[:4]
    assert short[4] != long[4]


def test_the_paper_s_model_has_no_early_epochs_and_refuses_dropout(classes):
    paper = {"model.conditioning": "all"}
    short, long = (losses(f"run{n}", classes, {**paper, "train.early_epochs": n}) for n in (1, 2))
    assert short == long
    with pytest.raises(DiscretaError, match=r"model\.dropout needs DiDiCM's head"):
        losses("refused", classes, {**paper, "model.dropout": 0.1})


def test_a_study_tunes_on_validation_tabulates_seeds_and_resumes(classes, cli):
    base = {
        "data.path": str(classes),
        "model.width": 4,
        "train": {"steps": 8, "batch_size": 8, "workers": 0},
    }
    study = {
        "base": base,
        "grid": {"data.image_size": [8], "augmentation": {"v1.0": {"augment.flip": True}}},
        "models": {"ours": None, "a|b": {"model.objective": "cross_entropy"}},
        "seeds": [0, 1],
        "learning_rates": [1e-9, 0.03],
    }
    Path("study.yaml").write_text(json.dumps(study))
    status, out, _ = cli("didicm", "study", "--config", "study.yaml")
    assert status == 0
    assert r"| data.image_size=8, v1.0 | a\|b | 0.03 |" in out
    folder = Path("runs/study")
    rows = list(csv.DictReader((folder / "study.csv").read_text().splitlines()))
    results = [
        p
        for p in folder.glob("runs/ours-*/result.json")
        if "lr: 0.03" in p.with_name("config.yaml").read_text()
    ]
    values = [json.loads(path.read_text())["best"]["uncalibrated"]["nll"] for path in results]
    assert float(rows[0]["nll_mean"]) == pytest.approx(np.mean(values))
    assert float(rows[0]["nll_std"]) == pytest.approx(abs(values[0] - values[1]) / 2**0.5)

    results[0].unlink()
    _, again, error = cli("didicm", "study", "--config", "study.yaml")
    assert again == out
    assert error.count("resuming") == 1


def test_a_model_that_gives_nan_is_an_error_and_not_a_class(didicm_run):
    classifier = didicm.Classifier.load(didicm_run)
    classifier.network.fc.bias.data.fill_(torch.nan)
    with pytest.raises(DiscretaError, match="not finite"):
        classifier.predict([picture(0)])
