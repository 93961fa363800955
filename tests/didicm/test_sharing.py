"""A frozen run on a local backbone: what it says of seen images, and what its files give away."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import ExifTags, Image, ImageOps
from torch.onnx._internal.exporter import _onnx_program

from discreta import DiscretaError, didicm
from discreta.didicm.evaluation.report import file_names
from discreta.didicm.prediction.inference import infer
from discreta.didicm.prediction.onnx_file import export_onnx
from discreta.didicm.run.plan import make_plan

OWNER = "some-owner"


def blotches(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_unlearnable(root, seeds, change=lambda image: image):
    for seed in seeds:
        (folder := root / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        change(blotches(seed)).save(folder / f"{seed}.png")
    return root


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("home") / OWNER
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(home / "vit")
    keys = {
        "model": {"backbone": home / "vit", "frozen": True},
        "data": {"image_size": 42, "cache_dir": home / "cache", "pixel_range": (0, 4095)},
        "data.path": write_unlearnable(home / "pets", range(20)),
        "output_dir": home / "my-run",
        "train": {"workers": 0, "steps": 5},
        "sampler.steps": 1,
        "device": "cpu",
    }
    return didicm.train(didicm.Config().updated(keys))


@pytest.fixture(scope="module")
def exported(run):
    """Exported as a model is that torch would write in two files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 1)
        export_onnx(didicm.Classifier.load(run, "cpu"), path := run.parent / "pets.onnx")
    return path


def test_copies_of_training_images_are_scored_out_of_fold(run, cli):
    def changed(image):
        return ImageOps.mirror(image).resize((60, 40))

    data = write_unlearnable(Path.cwd() / OWNER / "again", range(20), changed)
    _, out, error = cli("didicm", "eval", run, "--data", data, "--json", "--out", "report")
    found = json.loads(out)
    own = json.loads((run / "report" / "metrics.json").read_text())
    assert (found["count"], found["out_of_fold"], found["top1"]) == (20, 20, own["top1"])
    assert found["nll"] == pytest.approx(own["nll"])
    assert "20 images that the model has learned from" in error
    assert not any(OWNER.encode() in file.read_bytes() for file in Path("report").iterdir())


def test_a_model_without_its_run_refuses_to_be_measured_on_its_training_images(run, cli):
    alone = shutil.copytree(run / "model", "alone")
    status, _, error = cli("didicm", "eval", alone, "--data", run.parent / "pets")
    assert status == 2
    assert "has learned from all 20" in error


def test_files_for_sharing_name_the_run_and_hold_no_path(run, exported):
    for file in (exported, *(run / "model").iterdir(), *(run / "report").iterdir()):
        assert OWNER.encode() not in file.read_bytes(), file
    assert b"site-packages" not in exported.read_bytes()
    assert re.search(
        r"Run: <b>my-run<.*Data: <b>pets<", (run / "report/report.html").read_text(), re.S
    )


@pytest.mark.parametrize("kind", ["transparent", "turned", "12 bits", "square", "strip"])
def test_the_manual_s_onnx_example_gives_what_predict_gives(run, exported, kind):
    image = blotches(50, {"square": (40, 40), "strip": (400, 30)}.get(kind, (48, 32)))
    exif = Image.Exif()
    if kind == "transparent":
        image.putalpha(blotches(51).convert("L"))
    elif kind == "turned":
        exif[ExifTags.Base.Orientation] = 6
    elif kind == "12 bits":
        image = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 16)
    image.save("a.jpg", "PNG", exif=exif)
    shutil.copy(exported, "pets.onnx")
    manual = (Path(__file__).parents[2] / "docs" / "didicm.md").read_text()
    names = {"json": json, "np": np, "onnxruntime": onnxruntime}
    names |= {"Image": Image, "ImageOps": ImageOps}
    exec(re.search(r"```py\n(session = .*?)```", manual, re.S)[1], names)
    classifier = didicm.Classifier.load(run, "cpu")
    seen = []
    infer(classifier, "a.jpg", observe=lambda pixels, _: seen.append(pixels[0].numpy()))
    assert np.array_equal(names["image"], seen[0])
    assert names["probabilities"] == pytest.approx(classifier.predict_proba("a.jpg"), abs=1e-4)


def test_a_frozen_dinov2_keeps_each_image_s_proportions_up_to_a_bound(run):
    classifier = didicm.Classifier.load(run, "cpu")
    images = [blotches(0, size) for size in [(90, 90), (70, 42), (42, 70), (5000, 2), (9, 9)]]
    seen = []
    found = infer(classifier, images, observe=lambda pixels, _: seen.append(pixels.shape[1:3]))
    assert seen == [(42, 42), (42, 70), (70, 42), (42, 98), (42, 42)]
    assert np.allclose(found.probs, infer(classifier, images, batch_size=1).probs)


def test_a_backbone_that_trains_gets_squares(run):
    def rule(**data):
        model = {"init_from": run, "frozen": False}
        config = didicm.Config(
            model=model, data={"path": write_unlearnable(Path("new"), range(30, 50)), **data}
        )
        return make_plan(config).config.data.crop_rule

    assert rule() == "squash"
    with pytest.raises(DiscretaError, match="needs a frozen DINOv2"):
        rule(crop_rule="native")


def test_the_report_shows_the_surest_errors_of_every_split_and_the_weakest_class(didicm_run, cli):
    red, green = (255, 0, 0), (0, 255, 0)  # the colours of "<b>x" and of "=A1"
    files = {"train/01": (125, 115, 0), "val/01": red, "val/=A1": green}
    for folder, colour in files.items():
        Path("data", folder).mkdir(parents=True)
        Image.new("RGB", (12, 12), colour).save(f"data/{folder}/0.png")
    with pytest.warns(UserWarning, match="never predicts"):
        cli("didicm", "eval", didicm_run, "--data", "data", "--out", "report")
    page = Path("report/report.html").read_text()
    assert re.findall(r"%\n(.*?\.png)", page) == ["val/01/0.png", "train/01/0.png"]
    assert re.findall(r"<tr><td>(.*?)</td>", page) == ["01", "=A1", "&lt;b&gt;x"]


def test_captions_tell_apart_files_that_lie_outside_the_data():
    paths = ["/home/owner/a/cat/1.png", "/mnt/b/cat/1.png", "/mnt/b/dog/1.png"]
    assert list(file_names(paths, None).values()) == ["a/cat/1.png", "b/cat/1.png", "dog/1.png"]


def test_balanced_classes_get_coverage_by_class_and_finetune_does_not_mirror():
    def per_class(data, **keys):
        config = didicm.Config(data={"path": data}, calibration=keys)
        return make_plan(config).config.calibration.per_class

    unequal = write_unlearnable(Path("unequal"), [1, 3, 5, *range(0, 40, 2)])
    assert per_class(unequal)
    assert not per_class(unequal, per_class=False)
    assert not per_class(write_unlearnable(Path("equal"), range(8)))
    assert not didicm.Config.load("finetune").augment.flip
