"""What a GPU or Apple silicon would show, tested without one where that is possible."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from recipe_memory import HARDWARE, estimate
from support import picture, relative_error
from torch.overrides import TorchFunctionMode

from discreta import aquarius, didicm
from discreta.aquarius.config import DEMO
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.data.labelled import Labelled
from discreta.didicm.prediction import inference
from discreta.training.world import World


def test_synchronised_batch_norm_keeps_timm_s_activations():
    model, images = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    world = World(torch.device("cuda"), size=2, control=object())
    converted = world.synchronised(copy.deepcopy(model))
    assert isinstance(converted.bn1, torch.nn.SyncBatchNorm)
    assert torch.equal(converted(images), model(images))
    assert not didicm.Config.load("imagenet_strong").train.sync_batch_norm


def test_the_demo_asks_for_no_particular_backend():
    assert aquarius.Config().updated(DEMO).evaluation.backend == "auto"


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs CUDA's autocast rules")
def test_the_largest_recipe_fits_its_gpus_and_each_recipe_names_those_that_are_estimated():
    assert estimate("imagenet_strong", [])[-1] < 0.95 * HARDWARE["imagenet_strong"][1]
    recipes = {p.stem: p.read_text() for p in Path(__file__).parents[1].glob("configs/*/*.yaml")}
    named = {
        name: re.search(r"GPUs? of (\d+) GB", text)
        for name, text in recipes.items()
        if "GPU" in text and not name.startswith("study")  # which names the recipe that it runs
    }
    assert {name: int(found[1]) for name, found in named.items()} == {
        name: size for name, (_, size) in HARDWARE.items()
    }


class WithoutFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        assert getattr(result, "dtype", None) != torch.float64, "MPS has no float64"
        return result


def test_the_judge_makes_no_tensor_that_mps_cannot_hold():
    real = Labelled.from_dataset([(picture(i, channel=i), str(i)) for i in range(2)])
    judge = LabelJudge(real, 4, torch.device("cpu"))
    with WithoutFloat64():
        classes, features = judge([picture(1, channel=1)])
    assert (classes.tolist(), features.dtype) == ([1], np.float64)


@pytest.mark.parametrize(
    ("device", "precision", "dtype"),
    [
        ("cuda", "fp32", torch.float32),
        ("cuda", "fp16", torch.float16),
        ("cpu", "bf16", torch.float32),
    ],
)
def test_cuda_predicts_in_the_training_s_precision_and_a_cpu_in_fp32(device, precision, dtype):
    assert inference.prediction_dtype(torch.device(device), precision) == dtype


@pytest.mark.cuda
def test_a_model_that_asks_for_fp32_runs_in_fp32_on_cuda(didicm_run):
    loaded, seen = didicm.Classifier.load(didicm_run, "cuda"), []
    config = loaded.config.updated({"train.precision": "fp32"})
    loaded.network.trunk.stem[0].register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    didicm.Classifier(loaded.network, loaded.classes, config).predict([picture(0)])
    assert seen == [torch.float32]


@pytest.mark.cuda
def test_didirn_stays_in_16_bits_under_autocast_and_gives_nearly_fp32_s_scores():
    network, seen = didicm.didirn(18, 10, width=32).cuda().eval(), []
    inputs = [t.cuda() for t in (torch.randn(4, 3, 32, 32), torch.arange(4), torch.rand(4))]
    expected = network(*inputs)
    network.blocks[-1].register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    with torch.autocast("cuda", torch.float16):
        assert relative_error(network(*inputs), expected) < 0.02
    assert seen == [torch.float16]
