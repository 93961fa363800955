import csv
import json
from pathlib import Path

import numpy as np
import pytest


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
