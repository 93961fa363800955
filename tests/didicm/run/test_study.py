import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import write_classes
from torch import nn

from discreta import Callback, EarlyStopping, didicm
from discreta.didicm.run.study import Study
from discreta.errors import DiscretaError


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


def test_a_study_runs_anew_once_its_data_has_changed_and_not_for_a_new_default(
    tmp_path, cli, monkeypatch
):
    for split in ("train", "test"):
        write_classes(tmp_path / "data" / split, ["a", "b"])
    base = {"data.path": "data", "model.width": 4, "train": {"steps": 1, "workers": 0}}
    Path("study.yaml").write_text(json.dumps({"base": base, "models": {"ours": None}}))

    def runs_to_go_and_folders():
        error = cli("didicm", "study", "--config", "study.yaml")[2]
        return int(re.search(r"(\d+) runs to go", error)[1]), len(
            list(Path().glob("runs/study/runs/*"))
        )

    assert (runs_to_go_and_folders(), runs_to_go_and_folders()) == ((1, 1), (0, 1))
    Path("data/test/a/0.png").unlink()
    assert runs_to_go_and_folders() == (1, 1)
    Path("data/train/a/0.png").unlink()
    assert runs_to_go_and_folders() == (1, 2)
    monkeypatch.setattr("discreta.didicm.run.plan.HEAD_DROPOUT", 0.3)
    assert runs_to_go_and_folders() == (0, 2)


def tiny(classes, models, **keys):
    base = {"data.path": classes, "data.image_size": 8, "model.width": 4, "train.workers": 0}
    return {"base": base | {"train.steps": 2, "train.batch_size": 8}, "models": models, **keys}


class Counter(Callback):
    def __init__(self):
        self.started = []
        self.ended = []

    def on_start(self, run, config, history):
        self.started.append(run)

    def on_end(self, run, metrics):
        self.ended.append(run)


def backbone(scale=1.0):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.LeakyReLU(scale))


def test_an_edited_part_is_another_run_and_an_added_logger_is_not(classes):
    def run_with(**parts):
        counter = Counter()
        results = didicm.study(tiny(classes, {"<mine>": parts}), callbacks=[counter])
        assert counter.started == counter.ended
        return results.runs[0]["folder"], len(counter.started)

    first = didicm.study(tiny(classes, {"<mine>": {"backbone": backbone()}}))
    assert "&lt;mine&gt;" in first._repr_html_()
    assert run_with(backbone=backbone()) == (first.runs[0]["folder"], 0)

    loaded = backbone()
    nn.init.eye_(loaded[1].weight)
    edits = [
        {"backbone": backbone(0.5)},
        {"backbone": loaded},
        {"backbone": backbone(), "callbacks": [EarlyStopping("val_top1", patience=1)]},
        {"backbone": backbone(), "callbacks": [EarlyStopping("val_top1", patience=2)]},
    ]
    folders, trained = zip(*(run_with(**parts) for parts in edits), strict=True)
    assert trained == (1, 1, 1, 1)
    assert len({*folders, first.runs[0]["folder"]}) == 5
    assert run_with(**edits[-1]) == (folders[-1], 0)


def test_a_corruption_is_scored_as_eval_scores_it_without_training_again(classes, cli):
    clean = didicm.study(tiny(classes, {"ours": None}))
    counter = Counter()
    study = tiny(classes, {"ours": None}, corruptions={"noisy": {"degrade.noise": 2}})
    results = didicm.study(study, callbacks=[counter])
    assert not counter.started
    best = {row["corruption"]: row for row in results.runs if row["checkpoint"] == "best"}
    assert best["none"]["nll"] == clean.runs[0]["nll"] != best["noisy"]["nll"]
    out = cli("didicm", "eval", best["noisy"]["folder"], "degrade.noise=2", "--json")[1]
    assert json.loads(out)["uncalibrated"]["nll"] == pytest.approx(best["noisy"]["nll"])


def test_an_override_reaches_a_key_however_the_study_spells_it():
    given = {
        "base": {"train.epochs": 5, "model.width": 4},
        "grid": {"data.ratio": [1, 0.5], "data": {"v1.0": {"augment": {"shift": 0}}}},
        "models": {"a.b": {"model.width": 8}},
    }
    words = ["base.train.steps=3", "grid.data.ratio=[0.25]", "grid.data.v1.0.augment.shift=0.5"]
    first, added = Study.of(given, [*words, "models.a.b.model.width=16", "models.c.seed=1"]).cells()
    config = first.config
    assert (config.train.steps, config.train.epochs, config.data.ratio) == (3, None, 0.25)
    assert (config.augment.shift, config.model.width, added.config.model.width) == (0.5, 16, 4)


@pytest.mark.parametrize(
    ("keys", "parts", "complaint"),
    [
        ({}, {"quantizer": print}, "no argument 'quantizer'"),
        ({"jobs": 2}, {"backbone": backbone}, "set jobs to 1"),
        ({}, {"backbone": "resnet18"}, "it takes an object"),
        ({"grid": {"backbone": [backbone]}}, {}, "name each value"),
        ({"corruptions": {"x": {"data.ratio": 0.5}}}, {}, "'data.ratio' is no corruption"),
        ({"corruptions": {"x": {"degrade.resolution": 9}}}, {}, "the model sees 8 px"),
    ],
)
def test_a_study_that_cannot_be_done_is_refused_before_any_run(classes, keys, parts, complaint):
    with pytest.raises(DiscretaError, match=complaint):
        didicm.study(tiny(classes, {"ours": None}, **keys), **parts)
    assert not list(Path().glob("runs/study/runs/*"))
