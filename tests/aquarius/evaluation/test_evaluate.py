import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.metrics.pairwise import polynomial_kernel
from support import aquarius_config, picture
from torch_fidelity import feature_extractor_inceptionv3 as inception_v3

from discreta.aquarius.evaluation import distances, inception
from discreta.aquarius.evaluation.judges import FeatureJudge
from discreta.aquarius.evaluation.seen import inherited, record_training_images
from discreta.aquarius.run.workflow import fit, train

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


def test_other_real_images_are_near_and_wrong_ones_far(backbone):
    judge = FeatureJudge(backbone, torch.device("cpu"))
    real = judge([picture(i) for i in range(30)])
    alike, green = (
        judge.distances(judge([picture(100 + i, channel=c) for i in range(30)]), real)
        for c in (0, 1)
    )
    assert green["feature_frechet_distance"] > 10 * alike["feature_frechet_distance"]
    assert alike["kernel_distance_low"] < 0 < alike["kernel_distance_high"]
    assert green["kernel_distance_low"] > 10 * alike["kernel_distance_high"]


def write_pictures(folder, seeds):
    Path(folder).mkdir(parents=True, exist_ok=True)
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


def test_the_images_of_earlier_models_are_left_out_even_once_those_are_gone(backbone, cli):
    keys = {"evaluation.feature_model": backbone, "evaluation.clip_model": "./absent"}
    keys["train.steps"] = 1
    for name, first in (("grandparent", 100), ("parent", 200), ("child", 300)):
        write_pictures(f"{name}_data", range(first, first + 6))  # four train, and two validate
        write_pictures("all", range(first, first + 6))
        fit(aquarius_config(name, f"{name}_data", keys))
        keys["model.init_from"] = name

    for run in ("grandparent", "parent"):
        shutil.rmtree(run)
        shutil.rmtree(f"{run}_data")
    out = cli("aquarius", "eval", "child", "--data", "all", "--count", 12, "--json")[1]
    assert (json.loads(out)["kernel_distance_count"], json.loads(out)["held_out"]) == (6, True)
    Path("child/trained_on.safetensors").unlink()  # as in a run of an earlier release
    assert not inherited(Path("child"), read_data=True).is_complete


def test_a_run_s_own_report_leaves_out_the_images_of_its_earlier_model():
    for name, first in (("cat", 100), ("dog", 200)):
        write_pictures(f"before/{name}", range(first, first + 4))
        write_pictures(f"after/train/{name}", range(first + 10, first + 14))
        write_pictures(f"after/test/{name}", [*range(first, first + 4), first + 20])
    for caption in Path().glob("**/*.txt"):
        caption.unlink()
    keys = {"train.steps": 1, "evaluation.count": 4}
    _, _, before = fit(aquarius_config("parent", "before", keys))
    child = train(aquarius_config("child", "after", keys | {"model.init_from": "parent"}))
    assert child.metrics["judge_count"] == 10 - len(before.train) < 10


def test_fid_and_kid_are_the_textbook_ones_in_the_library_s_features(
    run, backbone, cli, monkeypatch
):
    monkeypatch.setattr(inception, "LAYER", "64")  # the first block's features, which are quick
    monkeypatch.setattr(distances, "_AT_ONCE", 4)
    network = write_inception("weights.pth")
    write_pictures("new", range(100, 106))
    flags = ["--data", "new", "--count", 6, "--inception-weights", "weights.pth"]
    status, out, _ = cli("aquarius", "eval", run, *flags, "--out", "report")
    metrics = json.loads(Path("report/metrics.json").read_text())
    assert (status, metrics["fid_count"], metrics["fid_real_count"]) == (0, 6, 6)
    assert "not Inception's published weights" in out
    assert f"Fréchet distance in {Path(backbone).name}: " in out

    cli("aquarius", "sample", run, "a thing", "--count", 6)
    drawn = [Image.open(path) for path in Path("samples").glob("*.png")]
    real = [picture(seed).resize((8, 8)) for seed in range(100, 106)]
    x, y = (
        network(torch.tensor(np.stack(images)).permute(0, 3, 1, 2))[0].double().numpy()
        for images in (drawn, real)
    )
    assert metrics["fid"] == pytest.approx(frechet(x, y), rel=1e-3)
    within = sum(polynomial_kernel(z)[~np.eye(6, dtype=bool)].mean() for z in (x, y))
    assert metrics["kid"] == pytest.approx(within - 2 * polynomial_kernel(x, y).mean(), rel=1e-3)
    judge = FeatureJudge(backbone, torch.device("cpu"))
    expected = frechet(judge(drawn), judge(real))
    assert metrics["feature_frechet_distance"] == pytest.approx(expected, rel=1e-3)


def write_inception(path):
    """Write random weights of torch-fidelity's class, and return its first block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception_v3, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(inception_v3.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = inception_v3.FeatureExtractorInceptionV3("local", ["64"])
    for name, weight in network.named_parameters():
        if name.startswith("Conv2d") and weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(network.state_dict(), path)
    return network


def frechet(x, y):
    """The trace of the covariances' root product is a sum of singular values."""
    a, b = ((z - z.mean(0)) / np.sqrt(len(z) - 1) for z in (x, y))
    shift = np.square(x.mean(0) - y.mean(0)).sum()
    return shift + np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")


def test_fid_without_its_library_or_its_weights_is_refused_before_the_data_is_read(
    run, cli, monkeypatch
):
    def refusal(*flags):
        status, _, error = cli("aquarius", "eval", run, "--data", "absent", "--fid", *flags)
        assert status == 2
        return error

    def no_network(*_, **__):
        raise OSError("no route")

    torch.save({"weight": Path("more than tensors")}, "other.pth")
    assert "other.pth: these are not the weights" in refusal("--inception-weights", "other.pth")
    monkeypatch.setattr(inception_v3, "load_state_dict_from_url", no_network)
    assert "(no route). Download https://" in refusal()
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    assert "pip install '.[fid]'" in refusal()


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
