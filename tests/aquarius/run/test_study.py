import csv
import json
from pathlib import Path

import torch
from support import aquarius_config

from discreta import aquarius
from discreta.aquarius.run.study import Study


def test_a_study_tabulates_the_reports_and_runs_an_edited_quantizer_anew(classes, cli):
    def above(threshold):
        def quantizer(groups):
            scales = groups.abs().mean(1)
            return torch.sign(groups) * (groups.abs() > threshold * scales[:, None]), scales

        return quantizer

    config = aquarius_config("unused", classes, {"train.steps": 1})
    study = {"base": config.model_dump(mode="json", exclude_unset=True)}
    Path("study.yaml").write_text(json.dumps(study | {"models": {"f": {"model.mode": "float"}}}))
    status, out, _ = cli("aquarius", "study", "--config", "study.yaml")
    assert status == 0
    assert "not FID" in out
    assert "CLIP" not in out

    def runs_with(quantizer):
        return aquarius.study("study.yaml", overrides={"models.mine.quantizer": quantizer}).runs

    kept, mine = runs_with(above(0.5))
    rows = list(csv.DictReader(Path("runs/study/study.csv").read_text().splitlines()))
    for row, run in zip(rows, (kept, mine), strict=True):
        report = json.loads((run["folder"] / "report/metrics.json").read_text())
        assert float(row["frechet_distance_mean"]) == report["frechet_distance"]
        size = (run["folder"] / "model/unet.safetensors").stat().st_size
        assert float(row["file_bytes_mean"]) == size
    assert mine["file_bytes"] < kept["file_bytes"]
    assert runs_with(above(0.5)) == [kept, mine]
    assert runs_with(above(1.5))[1]["val_loss"] != mine["val_loss"]
    assert len(list(Path().glob("runs/study/runs/*"))) == 3


def test_the_report_s_recipe_scales_to_the_original_s_with_the_mode_alone_changed():
    cells = Study.of("study_report", ["recipe=coco", "base.train.steps=40000"]).cells()
    coco = aquarius.Config.load("coco", ["train.steps=40000"])
    expected = [coco.updated({"model.mode": mode}) for mode in ("ternary", "binary", "float")]
    assert [cell.config for cell in cells] == expected
