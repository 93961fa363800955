import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import write_classes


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
