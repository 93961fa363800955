"""Each workflow of DiDiCM, on a GPU."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import didicm_config, last_checkpoint, picture, relative_error

from discreta import didicm
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows

pytestmark = pytest.mark.cuda
RECIPES = {
    "the paper's": {
        "model.conditioning": "all",
        "optimizer.name": "lamb",
        "augment": {"mixup": 0.2, "cutmix": 1.0},
        "train": {"accumulation": 2, "precision": "fp16"},
    },
    "cross-entropy": {"model.objective": "cross_entropy", "optimizer.name": "muon"},
    "ordinal": {"diffusion.process": "ordinal", "diffusion.order": ["01", "=A1", "<b>x"]},
    "a loader's worker": {"train.balance": True, "train.workers": 1},
    "timm's": {"model": {"backbone": "test_resnet", "width": None}, "data.image_size": 16},
}


def train(run, data, keys=None):
    return fit(didicm_config(run, data, {"device": "cuda", **(keys or {})}))[0]


def probabilities(run, device, pictures):
    return didicm.Classifier.load(run, device).predict_proba(pictures)


def test_it_learns_in_16_bits_and_the_model_says_the_same_on_a_cpu(classes, capsys):
    run = train("run", classes, {"train.steps": 30, "optimizer.lr": 0.01})
    assert re.search("on 1 x cuda in b?float16", capsys.readouterr().err)
    assert read_rows(run)[-1]["val_top1"] == 1
    pictures = [picture(i, channel=i) for i in range(3)]
    found, expected = (probabilities(run, device, pictures) for device in ("cuda", "cpu"))
    assert np.abs(found - expected).max() < 0.05


@pytest.mark.parametrize("recipe", RECIPES)
def test_its_first_losses_are_the_cpu_s(classes, recipe):
    keys = RECIPES[recipe] | {"train.steps": 2, "sampler.steps": 2, "model.dropout": 0}
    on_cpu = {"device": "cpu", "train.precision": "fp32", "train.workers": 0}
    config = didicm_config("gpu", classes, keys).updated({"device": "cuda"})
    runs = fit(config), fit(config.updated({"output_dir": "cpu", **on_cpu}))
    found, expected = (read_rows(run)[-1]["loss"] for run, _ in runs)
    assert found == pytest.approx(expected, rel=0.1)


def test_a_run_resumes_with_its_dropout_and_loss_scale_and_then_on_a_cpu(classes):
    keys = {"train.precision": "fp16", "model.dropout": 0.5, "train.early_epochs": 0}
    keys |= {"optimizer": {"decay_steps": 8, "warmup_steps": 0}, "train.export": "last"}
    state = torch.cuda.get_rng_state()
    for run, steps in [("whole", 6), ("halves", 3), ("halves", 6)]:
        train(run, classes, keys | {"train.steps": steps})
    assert torch.equal(state, torch.cuda.get_rng_state())
    whole, halves = (last_checkpoint(Path(run)) for run in ("whole", "halves"))
    assert halves.progress["scaler"] == whole.progress["scaler"] != {}
    weights = (torch.cat([w.flatten() for w in c.parts["model"].values()]) for c in (whole, halves))
    assert relative_error(*weights) < 1e-3
    train("halves", classes, keys | {"train.steps": 7, "device": "cpu"})
    assert last_checkpoint(Path("halves")).step == 7


@pytest.mark.parametrize("sampler", ["cp", "cl", "full"])
def test_predict_names_the_classes_that_it_names_on_a_cpu(didicm_run, classes, command, sampler):
    files = [folder / "0.png" for folder in classes.iterdir()]
    options = ["--sampler", sampler, "--top-k", 1, "--csv"]
    found, expected = (
        command("didicm", "predict", didicm_run, *files, *options, "--device", device)[0]
        for device in ("cuda", "cpu")
    )
    assert [row.split(",")[:2] for row in found.split()] == [
        row.split(",")[:2] for row in expected.split()
    ]


@pytest.mark.parametrize("recipe", ["photos", "finetune"])
def test_a_pretrained_backbone_is_fitted_audited_and_asked(classes, command, recipe):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.Dinov2Config(**sizes, image_size=12)
    transformers.Dinov2Model(config).save_pretrained("backbone")
    keys = ["model.backbone=./backbone", f"data.path={classes}", "data.image_size=8"]
    keys += ["output_dir=run", "device=cuda", "data.cache_dir=cache", "train.workers=0"]
    command("didicm", "train", "--config", recipe, *keys, *["train.steps=3"] * (recipe != "photos"))
    assert json.loads(command("didicm", "eval", "run", "--json")[0])["top1"] == 1
    assert json.loads(command("didicm", "audit", "run", "--json")[0]) == []
    pictures = [picture(i, channel=i) for i in range(3)]
    found, expected = (probabilities("run", device, pictures) for device in ("cuda", "cpu"))
    assert np.abs(found - expected).max() < 0.05


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_run_on_the_second_gpu_mixes_in_no_tensor_of_the_first(classes):
    assert read_rows(train("run", classes, {"device": "cuda:1"}))[-1]["step"] == 4
