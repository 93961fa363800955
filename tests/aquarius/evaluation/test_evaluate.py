import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from support import aquarius_config, picture

from discreta import aquarius
from discreta.aquarius.evaluation.judges import FeatureJudge
from discreta.aquarius.evaluation.scoring import KernelTest
from discreta.aquarius.evaluation.seen import record_training_images
from discreta.aquarius.run.workflow import fit
from discreta.data.captioned import Captioned

MEAN, SPREAD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**sizes, image_size=16, patch_size=4, initializer_range=0.2)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(
        size={"shortest_edge": 20}, crop_size=16, image_mean=MEAN, image_std=SPREAD
    ).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory, captioned, backbone):
    """A run on captions, for which there is no CLIP."""
    keys = {"evaluation.feature_model": backbone, "evaluation.clip_model": "./absent"}
    return fit(aquarius_config(tmp_path_factory.mktemp("run"), captioned, keys))[0]


def test_features_are_the_backbone_s_class_token_for_the_whole_image(backbone):
    images = [picture(i, (16, 16), i) for i in range(9)]
    pixels = torch.tensor((np.stack(images) / 255 - MEAN) / SPREAD).permute(0, 3, 1, 2).float()
    expected = transformers.Dinov2Model.from_pretrained(backbone)(pixels).last_hidden_state[:, 0]
    found = FeatureJudge(backbone, torch.device("cpu"))(images)
    assert found == pytest.approx(expected.detach().numpy(), abs=1e-4)


def test_a_model_of_timm_gives_its_pooled_features_of_the_whole_image():
    model = timm.create_model("test_resnet", num_classes=0).eval()
    model.pretrained_cfg |= {"input_size": (3, 16, 16), "mean": MEAN, "std": SPREAD}
    timm.models.save_for_hf(model, "resnet", safe_serialization=True)
    images = [picture(i, (16, 16), i) for i in range(3)]
    pixels = torch.tensor((np.stack(images) / 255 - MEAN) / SPREAD).permute(0, 3, 1, 2).float()
    found = FeatureJudge("resnet", torch.device("cpu"))(images)
    assert found == pytest.approx(model(pixels).detach().numpy(), abs=1e-4)


def test_other_real_images_are_near_and_wrong_ones_far(run, backbone):
    data = Captioned.from_dataset([(picture(i), "picture") for i in range(40)])
    test = KernelTest(aquarius.AquariusPipeline.from_pretrained(run, "dense"), data, backbone, 30)
    alike, green = (
        test.score([picture(100 + i, channel=c).resize((8, 8)) for i in range(30)]) for c in (0, 1)
    )
    assert alike["kernel_distance_low"] < 0 < alike["kernel_distance_high"]
    assert green["kernel_distance_low"] > 10 * alike["kernel_distance_high"]


def write_pictures(folder, seeds):
    Path(folder).mkdir(exist_ok=True)
    for seed in seeds:
        picture(seed).save(f"{folder}/new{seed}.png")
        Path(f"{folder}/new{seed}.txt").write_text("a thing")


def test_with_too_few_held_out_images_there_is_no_distance_to_training_images(run, cli):
    status, out, error = cli("aquarius", "eval", run, "--json", "--out", "report")
    assert (status, [key for key in json.loads(out) if "kernel" in key]) == (0, [])
    assert "give --data images that did not train the model" in error
    assert Path("report/report.html").read_text().count("<figure>") == 2


def test_other_data_is_scored_without_the_training_images_even_once_they_have_moved(backbone, cli):
    write_pictures("data", range(100, 106))
    keys = {"evaluation.feature_model": backbone, "evaluation.clip_model": "./absent"}
    run, _, splits = fit(aquarius_config("run", "data", keys))
    record_training_images(run, splits.train)
    write_pictures("mixed", range(200, 203))
    for path in Path("data").iterdir():
        shutil.copy(path, "mixed")
        if path.suffix == ".png":  # other bytes, and the same picture
            Image.open(path).resize((24, 24)).save(Path("mixed", path.name))
    status, out, error = cli("aquarius", "eval", run, "--data", "mixed", "--json")
    assert (status, json.loads(out)["kernel_distance_count"]) == (0, 3 + 2)  # 2 were held out
    assert "no clip_ratio" in error
    write_pictures(Path("data").rename("moved"), range(200, 204))
    status, out, error = cli("aquarius", "eval", run, "--data", "moved")
    assert "From 6 samples to 6 real images, in a pretrained model's features. Lower is" in out
    assert "left out 4 of 10 images" in error
    assert "Data: <b>moved</b>" in (run / "report/other/report.html").read_text()


def test_the_results_are_explained_and_unseen_classes_marked(classes, cli):
    run = fit(aquarius_config("mine", classes, {"data.unseen_classes": ["01"]}))[0]
    out = cli("aquarius", "eval", run, "--out", "report")[1]
    page = Path("report/report.html").read_text()
    for words in (
        "The share of 6 samples",
        "kept out of training: 01",
        "it is not FID",
        "Higher is",
    ):
        assert words in out
        assert words in page
    assert out.splitlines()[-2].startswith("None of the 3 samples shown looks like a copy")
    assert "a photo of a 01 (unseen)" in page
    assert f"Run: <b>mine</b> · Data: <b>{classes.name}</b>" in page
    assert str(classes.parent) not in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--clip-model", "./absent"], "no CLIP model here"),
        (["--feature-model", "./absent"], "no feature model here"),
        (["--feature-model", "text"], "gives no pooled features"),
        (["--count", 2, "--feature-model", "text"], "needs 3 or more images"),
    ],
)
def test_a_score_that_was_asked_for_and_cannot_be_had_exits_2(run, backbone, cli, flags, message):
    shutil.copytree(run / "model" / "text_encoder", "text")
    shutil.copy(Path(backbone, "preprocessor_config.json"), "text")
    write_pictures("new", range(100, 103))
    status, _, error = cli("aquarius", "eval", run, "--data", "new", "--out", "report", *flags)
    assert status == 2
    assert message in error
    assert not Path("report").exists()
