"""Input past a stated limit is refused by a process that has little memory and time to spare."""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import run_process, write_png_declaring

from discreta.aquarius.lowbit.packed_file import PACKED
from discreta.aquarius.storage.model_file import find_model_file
from discreta.didicm.prediction.classifier import CLASSIFIER, FILE_NAME

SPARE_BYTES = 200_000_000
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


def refusal(*arguments):
    status, error = run_process(*arguments, spare_bytes=SPARE_BYTES)
    assert status == 2, error
    return error


def test_the_cap_admits_a_small_picture_and_stops_one_at_the_limit(didicm_run):
    arguments = ["didicm", "predict", didicm_run, "a.png", "--device", "cpu"]
    Image.new("1", (100, 100)).save("a.png")
    assert run_process(*arguments, spare_bytes=SPARE_BYTES)[0] == 0
    Image.new("1", (12_000, 10_000)).save("a.png")
    assert "a.png: not enough memory" in run_process(*arguments, spare_bytes=SPARE_BYTES)[1]


@pytest.mark.parametrize("side", [11_000, 60_000])
@pytest.mark.parametrize("model", ["didicm", "aquarius"])
def test_too_many_pixels_are_refused_from_the_header(classes, model, side):
    write_png_declaring(Path(shutil.copytree(classes, "data"), "01", "0.png"), side)
    keys = ["text.encoder=seeded"] if model == "aquarius" else []
    error = refusal(model, "train", "data.path=data", "device=cpu", *keys)
    assert "0.png: more than the limit of 120,000,000 pixels" in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("a: " + "[" * 100_000, "nest at most 16", id="deep"),
        pytest.param("a: &a [*a]", "nest at most 16", id="circular"),
        pytest.param("#" * 300_000, "have at most 256,000 bytes", id="long"),
        pytest.param(ALIASES, "hold at most 50,000 values", id="aliases"),
    ],
)
def test_a_config_too_long_or_too_deep_is_refused(text, message):
    Path("a.yaml").write_text(text)
    assert f"a.yaml: a config may {message}" in refusal("didicm", "train", "--config", "a.yaml")


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"layers_per_block": 10**9}, "beyond the limits"),
        ({"block_out_channels": [2**20]}, "beyond the limits"),
        ({"block_out_channels": [2**15]}, "misshapen"),
    ],
)
def test_a_unet_s_declared_sizes_are_checked_before_it_is_built(aquarius_run, declared, message):
    tensors, header = PACKED.read(find_model_file(aquarius_run))
    PACKED.write(Path("big.safetensors"), tensors, {**header, "unet": header["unet"] | declared})
    error = refusal("aquarius", "sample", "big.safetensors", "a", "--device", "cpu")
    assert "big.safetensors" in error
    assert message in error


def test_a_classifier_s_declared_sizes_are_checked_before_it_is_built(didicm_run, classes):
    tensors, stored = CLASSIFIER.read(didicm_run / "model" / FILE_NAME)
    stored["run"]["model"].update(backbone="didirn152", width=512)  # 15 GB, if it were built
    CLASSIFIER.write(Path("big.safetensors"), tensors, stored)
    error = refusal("didicm", "predict", "big.safetensors", classes, "--device", "cpu")
    assert "big.safetensors: cannot load the model" in error
