import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from support import didicm_config, write_classes

from discreta import didicm


def files_of(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_corrupted_evaluation_says_so_and_spares_the_run_s_report(didicm_run, cli):
    run = Path(shutil.copytree(didicm_run, "run"))
    before = files_of(run / "report")
    status, out, _ = cli("didicm", "eval", run, "degrade.noise=3")
    assert status == 0
    assert "degrade.noise=3" in out
    assert "degrade.noise=3" in (run / "report/other/report.html").read_text()
    metrics = json.loads((run / "report/other/metrics.json").read_text())
    assert metrics["corruption"] == {"degrade.noise": 3}
    assert metrics["nll"] > json.loads(before[run / "report/metrics.json"])["nll"]
    assert cli("didicm", "eval", run, "degrade.noise=3", "--out", run / "report")[0] == 2
    assert files_of(run / "report") == before


@pytest.mark.filterwarnings("ignore:the frozen backbone")
def test_a_frozen_model_is_scored_on_corrupted_pixels_and_never_on_kept_features(cli):
    for split in ("train", "test"):
        write_classes(Path("data", split), ["a", "b"], each=6)
    keys = {"model.frozen": True, "train.steps": None, "data.image_size": 12}
    run = didicm.train(didicm_config("run", "data", keys))
    files = sorted(Path("data/test").glob("*/*.png"))
    blurred = [Image.open(file).filter(ImageFilter.GaussianBlur(2)) for file in files]
    probs = didicm.Classifier.load(run).predict_proba(blurred)
    expected = -np.log(probs[np.arange(12), np.arange(12) // 6]).mean()
    clean = json.loads((run / "report/metrics.json").read_text())
    assert expected != pytest.approx(clean["nll"], rel=1e-3)
    for words in ([], ["--data", "data"]):
        metrics = json.loads(cli("didicm", "eval", run, "degrade.blur=2", "--json", *words)[1])
        assert (metrics["count"], metrics["out_of_fold"]) == (12, 0)
        assert metrics["nll"] == pytest.approx(expected, rel=1e-3)

    shutil.rmtree("data/test")
    didicm.train(didicm_config("run", "data", keys))
    status, _, error = cli("didicm", "eval", run, "degrade.blur=2")
    assert status == 2
    assert "has not learned from" in error
