import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import aquarius_config, picture

from discreta import aquarius
from discreta.aquarius.evaluation.judges import FeatureJudge
from discreta.aquarius.evaluation.scoring import KernelTest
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


def test_other_real_images_are_near_and_wrong_ones_far(run, backbone):
    data = Captioned.from_dataset([(picture(i), "picture") for i in range(40)])
    test = KernelTest(aquarius.AquariusPipeline.from_pretrained(run, "dense"), data, backbone, 30)
    alike, green = (
        test.score([picture(100 + i, channel=c).resize((8, 8)) for i in range(30)]) for c in (0, 1)
    )
    assert alike["kernel_distance_low"] < 0 < alike["kernel_distance_high"]
    assert green["kernel_distance_low"] > 10 * alike["kernel_distance_high"]


def test_eval_without_clip_gives_the_kernel_distance_and_says_what_is_missing(run, cli):
    status, out, error = cli("aquarius", "eval", run, "--json", "--out", "report")
    metrics = json.loads(out)
    assert (status, "clip_ratio" in metrics) == (0, False)
    assert "no clip_ratio" in error
    assert metrics["kernel_distance_low"] < metrics["kernel_distance"]
    assert (metrics["kernel_distance_count"], metrics["kernel_distance_split"]) == (4, "train")
    assert Path("report/report.html").read_text().count("<figure>") == 4


def test_other_data_is_scored_although_the_training_images_are_gone(captioned, backbone, cli):
    run = fit(
        aquarius_config(
            "run", shutil.copytree(captioned, "data"), {"evaluation.clip_model": "./absent"}
        )
    )[0]
    shutil.rmtree("data")
    flags = ["--data", captioned, "--feature-model", backbone]
    status, out, error = cli("aquarius", "eval", run, *flags)
    assert status == 0
    assert "to 6 real images\n" in out
    assert "no nearest training images" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--clip-model", "./absent"], "no CLIP model here"),
        (["--feature-model", "./absent"], "no feature model here"),
        (["--feature-model", "text"], "gives no pooled features"),
        (["--count", 2], "needs 3 or more images"),
    ],
)
def test_a_score_that_was_asked_for_and_cannot_be_had_exits_2(run, backbone, cli, flags, message):
    shutil.copytree(run / "model" / "text_encoder", "text")
    shutil.copy(Path(backbone, "preprocessor_config.json"), "text")
    status, _, error = cli("aquarius", "eval", run, "--out", "report", *flags)
    assert status == 2
    assert message in error
    assert not Path("report").exists()
