"""The examples on each release's pages run on today's code, in a folder with what they name."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import diffusers
import numpy as np
import onnxruntime
import pytest
import safetensors
import timm
import torch
import yaml
from PIL import Image, ImageOps
from release.pages import examples
from release.running import command

from discreta import aquarius, didicm

DATA = {
    "pets": "classes",
    "more_pets": "folders/val",
    "new_photos": "wide/ant",
    "more_photos": "wide/Bee",
    "scans": "table",
    "imagenet": "copies",
    "pictures": "txt",
    "coco": "coco",
    "prompts.txt": "prompts.txt",
    "photo.jpg": "wide/ant/0.jpg",
    "a.jpg": "wide/ant/2.jpg",
    "bus.png": "txt/1.png",
}
ORIGINAL = "aquarius_ternary_step260000_base3.safetensors"
MODELS = {
    "my-stable-diffusion": "sd",
    "sd15.safetensors": "sd15.safetensors",
    "sketch.safetensors": "sketch.safetensors",
    "model_best.pth.tar": "model_best.pth.tar",
    ORIGINAL: ORIGINAL,
}
# What an example takes for granted, and how the command that makes it begins.
MADE_EARLIER = {
    "runs/didicm-pets": "didicm train --config photos data.path=pets",
    "runs/aquarius-pictures": "aquarius train data.path=pictures train.steps=2",
    "runs/cifar": "aquarius convert google/ddpm-cifar10-32",
    "pets.onnx": "didicm export",
    "samples/000-a-red-bus.png": "aquarius sample runs/aquarius-pictures a red bus a sleeping cat",
}
SHELL = [example for example in examples("sh", "console") if example.commands]
pytestmark = pytest.mark.filterwarnings("ignore")


def each(chosen):
    return pytest.mark.parametrize("example", chosen, ids=lambda example: example.place)


@pytest.fixture(scope="module")
def home(data, models, tmp_path_factory):
    """A user's folder. It is the same for all examples, as runs name their data by its path."""
    folder = tmp_path_factory.mktemp("home")
    for root, names in ((data, DATA), (models, MODELS)):
        for name, source in names.items():
            copy = shutil.copytree if (root / source).is_dir() else shutil.copyfile
            copy(root / source, folder / name)
    # The stand-in for CLIP has a token for each letter, and reads twelve.
    (folder / "prompts.txt").write_text("a red bus\na cat\n")
    # The authors' checkpoint has five classes.
    for name in ("x", "y"):
        shutil.copytree(data / "classes" / "9", folder / "imagenet" / "train" / name)
    return folder


@pytest.fixture(scope="module")
def made(home, tmp_path_factory):
    """Return a function that puts one of `MADE_EARLIER` in the user's folder."""
    store = tmp_path_factory.mktemp("made")

    def put(name):
        if (home / name).exists():
            return
        (home / name).parent.mkdir(exist_ok=True)
        if (store / name).exists():
            return _copy(store / name, home / name)
        commands = (words for example in reversed(SHELL) for words in example.commands)
        words = next(words for words in commands if " ".join(words).startswith(MADE_EARLIER[name]))
        for needed in _needs(" ".join(words), MADE_EARLIER.keys() - {name}):
            put(needed)
        command(*words)
        _copy(home / name, store / name)

    return put


def _copy(source, target):
    target.parent.mkdir(exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)


def _needs(text, names=MADE_EARLIER):
    return [name for name in names if re.search(rf"(?<!--out ){re.escape(name)}", text)]


@pytest.fixture(autouse=True)
def _at_home(home, monkeypatch, _seeded_and_out_of_the_checkout):
    monkeypatch.chdir(home)
    yield
    for path in home.iterdir():
        if path.name not in DATA | MODELS:
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def serve(words):
    """Start the server, open the address that it prints, and stop it."""
    arguments = [sys.executable, "-m", "discreta", *words]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, **output) as server:
        try:
            printed = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", printed)):
                line = server.stdout.readline()
                assert line, printed
                printed += line
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with browser.open(address[0], timeout=60) as page:
                assert b"Prompt" in page.read()
        finally:
            server.kill()


@each(SHELL)
def test_the_commands_of_a_page_run(example, made):
    earlier = None
    for words in example.commands:
        for name in _needs(" ".join(words)):
            made(name)
        if words[1] == "train":
            # Two commands that differ in more than their length are a choice, and no resume.
            kind = [word for word in words if not word.startswith("train.steps=")]
            if earlier and earlier != kind:
                shutil.rmtree("runs", ignore_errors=True)
            earlier = kind
        if words[1] == "serve":
            serve(words)
            continue
        printed = command(*words).out
        if "--json" in words:
            json.loads(printed)
        if "--out" in words:
            assert Path(words[words.index("--out") + 1]).exists()


class Names(dict):
    """The variables of an example. Those that its page takes for granted are made when read."""

    def __init__(self, made, data):
        script = runpy.run_path(f"{data}/script.py")
        rows = np.random.default_rng(0).normal(size=(30, 4))

        class OtherStripes(script["Stripes"]):
            def __getitem__(self, index):
                return super().__getitem__(index + len(self))

        def pipe():
            made("runs/aquarius-pictures")
            return aquarius.AquariusPipeline.from_pretrained("runs/aquarius-pictures")

        self.makers = {
            "pipe": pipe,
            "trained": lambda: timm.create_model("test_resnet"),
            "network": script["Network"],
            "config": lambda: didicm.Config(data={"image_size": 16}, train={"steps": 2}),
        }
        modules = aquarius, didicm, json, onnxruntime, safetensors, timm, torch, Image, ImageOps
        super().__init__(
            {module.__name__.rpartition(".")[2]: module for module in modules},
            np=np,
            AquariusPipeline=aquarius.AquariusPipeline,
            pil_image=Image.open("photo.jpg"),
            array=np.zeros((20, 20, 3), np.uint8),
            images=["a.jpg", "photo.jpg"],
            features=rows,
            new_features=rows[:2],
            labels=rows.argmax(1),
            dataset=script["Stripes"](),
            other=OtherStripes(),
        )

    def __missing__(self, name):
        with suppress(AttributeError):
            return getattr(diffusers, name)
        self[name] = self.makers[name]()
        return self[name]


@each(examples("py", "python"))
def test_the_code_of_a_page_runs(example, made, data):
    for name in _needs(example.text):
        made(name)
    exec(compile(example.code, example.place, "exec"), {}, Names(made, data))


@each(examples("yaml"))
def test_the_study_of_a_page_makes_its_tables(example):
    study = yaml.safe_load(example.text)
    study["base"] |= {"train.epochs": 1}
    study["grid"] |= {"data.image_size": [16], "data.ratio": [1]}
    study["models"]["DiDiCM"] |= {"model.width": 4}
    study["models"]["ResNet"] |= {"model.backbone": "test_resnet"}
    Path("my.yaml").write_text(yaml.safe_dump(study | {"seeds": [0]}))
    command("didicm", "study", "--config", "my.yaml")
    written = {path.name for path in Path(study["output_dir"]).iterdir()}
    assert written >= {"study.md", "study.csv", "study.png"}
