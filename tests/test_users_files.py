"""One rule for every command: it replaces or deletes only what it wrote, and never its input."""

import argparse
import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from aquarius.storage.test_model_file import write_as_the_original
from didicm.networks.test_authors import authors_style_run
from support import TINY_DDPM, TINY_UNET, aquarius_config, didicm_config

from discreta import aquarius, didicm
from discreta.cli import build_parser

CONVERT = (
    "device=cpu conversion.calibration=0 conversion.samples=2 sampling.steps=1 teacher.steps=1 "
    "train.precision=fp32 train.workers=0 evaluation.backend=dense"
)
# The words after each command that writes. It runs twice, with {steps} at 0 and then at 1.
WRITERS = {
    "didicm train": "--config in/didicm.yaml output_dir=out train.steps=1{steps}",
    "didicm eval": "in/didicm --out out",
    "didicm export": "in/didicm --out out/model.onnx",
    "didicm study": "--config in/study.yaml output_dir=out",
    "didicm import": "in/authors.pth.tar --out out --image-size 8",
    "aquarius train": "--config in/aquarius.yaml output_dir=out train.steps=1{steps}",
    "aquarius sample": "in/aquarius a --out out --backend dense",
    "aquarius eval": "in/aquarius --out out --count 3 --backend dense",
    "aquarius convert": f"in/ddpm --out out {CONVERT} train.steps={{steps}}",
    "aquarius distill": "in/aquarius --out out --steps 1 train.steps=1 train.batch_size=2",
    "aquarius study": "--config in/aquarius-study.yaml output_dir=out",
    "aquarius pack": "in/aquarius --out out/model.safetensors",
    "aquarius export": "in/aquarius --out out --steps 1",
    "aquarius import": "in/original.safetensors --out out",
}
READERS = {"inspect", "predict", "audit", "serve"}


def commands_of(parser):
    return next(a for a in parser._actions if isinstance(a, argparse._SubParsersAction)).choices


def test_every_command_is_held_to_the_rule():
    models = commands_of(build_parser())
    found = {f"{m} {c}" for m in models for c in commands_of(models[m]).keys() - READERS}
    assert found == WRITERS.keys()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, classes, aquarius_run):
    folder = tmp_path_factory.mktemp("inputs")
    didicm.train(didicm_config(folder / "didicm", classes, {"sampler.steps": 1}))
    shutil.copytree(aquarius_run, folder / "aquarius")
    for name, config in (("didicm", didicm_config), ("aquarius", aquarius_config)):
        values = config("out", classes).model_dump(mode="json", exclude_unset=True)
        (folder / f"{name}.yaml").write_text(json.dumps(values))
    base = {"data.path": str(classes), "train.steps": 1, "model.width": 8, "train.workers": 0}
    (folder / "study.yaml").write_text(json.dumps({"base": base, "models": {"ours": None}}))
    study = {"recipe": str(folder / "aquarius.yaml"), "models": {"ours": None}}
    (folder / "aquarius-study.yaml").write_text(json.dumps(study))
    unet = diffusers.UNet2DModel(**TINY_DDPM)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / "ddpm")
    unet = aquarius.build_unet("ternary", **TINY_UNET)
    write_as_the_original(unet, "ternary", "b3", folder / "original.safetensors")
    weights = {}
    authors_style_run(
        weights, torch.zeros(1, 3, 40, 40), torch.tensor([0]), torch.ones(1), [2] * 4, 2
    )
    torch.save(weights, folder / "authors.pth.tar")
    return folder


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"my own {path}")
    return {path: path.read_bytes()}


@pytest.mark.parametrize("command", WRITERS)
def test_a_command_spares_its_input_and_the_user_s_files(command, inputs, cli):
    def run(steps, mine):
        status, _, error = cli(*command.split(), *WRITERS[command].format(steps=steps).split())
        assert {path: path.read_bytes() for path in mine} == mine
        return status, error

    Path("in").symlink_to(inputs)
    given = files_under(inputs)
    assert run(0, given)[0] == 0
    written = [path for path in files_under("out") if not path.name.startswith(".")]

    notes = {}
    for folder in {path.parent for path in written}:
        notes |= plant(folder / "README.md")
    status, error = run(1, given | notes)
    assert status == 0 or "exists already" in error

    for path in {path.with_stem(path.stem.strip("0123456789")): path for path in written}.values():
        if {"cache", "runs", "text_encoder"}.isdisjoint(path.parts):
            shutil.rmtree("out")
            assert run(0, plant(path))[0] in (0, 2)
    assert files_under(inputs) == given


@pytest.mark.parametrize(
    "line",
    [
        "pack run/model --out run/model/unet.safetensors",
        "pack run --out run/model/unet.safetensors",
        "pack link --out run/model/unet.safetensors --compact",
        "distill run/model --out run --steps 1",
        "convert run --out run",
    ],
)
def test_an_output_that_is_the_input_is_refused(line, aquarius_run, cli):
    shutil.copytree(aquarius_run, "run")
    Path("link").symlink_to("run/model/unet.safetensors")
    before = files_under("run")
    status, _, error = cli("aquarius", *line.split())
    assert (status, files_under("run")) == (2, before)
    assert "would replace the input" in error


def test_a_run_keeps_the_config_that_the_user_edited_and_follows_it(classes, cli):
    Path("first.yaml").write_text(didicm_config("run", classes).to_yaml())
    assert cli("didicm", "train", "--config", "first.yaml")[0] == 0
    config = Path("run/config.yaml")
    config.write_text(edited := "# longer\n" + config.read_text().replace("steps: 4", "steps: 5"))
    assert cli("didicm", "train", "--config", config)[0] == 0
    assert config.read_text() == edited
    assert Path("run/checkpoints/step-00000005.safetensors").exists()
