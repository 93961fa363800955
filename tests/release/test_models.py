"""A released model gives what it gave."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from release import outputs
from release.cases import SECOND, run_in, runs
from release.running import command, start

# Room for sums in another order, and no more: 1e-5 is a 400th of a grey level.
TOLERANCE = 1e-5
PACKED = {
    "ternary": ("aquarius-ternary", []),
    "binary": ("aquarius-binary", []),
    "float": ("aquarius-float", []),
    "compact": ("aquarius-ternary", ["--compact"]),
    "quantized": ("aquarius-float", ["--mode", "ternary"]),
    "latent": ("aquarius-latent", []),
    "hub-encoder": ("aquarius-long-captions", []),
    "half-finished": ("aquarius-demo", []),
}
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_holds(found, released, where="the result"):
    """Assert that all that was released is found. A mapping may have gained keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in found, f"{where} lacks {key!r}"
            assert_holds(found[key], value, f"{where}[{key!r}]")
    elif isinstance(released, list):
        assert len(found) == len(released), where
        for place, value in enumerate(released):
            assert_holds(found[place], value, f"{where}[{place}]")
    elif np.asarray(released).dtype.kind == "f":
        np.testing.assert_allclose(found, released, 0, TOLERANCE, False, where)
    else:
        np.testing.assert_array_equal(found, released, where)


@pytest.fixture
def assert_same(release):
    """Assert that a function gives today what it gave with the release, and return that."""

    def compare(function, *arguments):
        released = release.returns(function, *arguments)
        assert_holds(function(*arguments), released)
        return released

    return compare


@pytest.fixture
def finished(unbroken):
    return lambda name: run_in(unbroken(name))


@pytest.fixture
def packed(release, finished):
    def pack(kind):
        name, flags = PACKED[kind]
        words = ["aquarius", "pack", finished(name), "--out", "model.safetensors", *flags]
        return release.writes(start, words) / "model.safetensors"

    return pack


@runs("didicm", where=lambda run: run.finishes)
def test_a_classifier_gives_the_same_probabilities_and_sets(assert_same, finished, data, name):
    assert_same(outputs.predictions, finished(name), data, name)


def test_an_imported_classifier_gives_the_same_probabilities(release, assert_same, models, data):
    words = ["didicm", "import", models / "model_best.pth.tar", "--out", "model"]
    assert_same(outputs.predictions, release.writes(start, words) / "model", data, "imported")


@runs("didicm-csv", "didicm-photos", "didicm-unequal", "didicm-16-bit")
def test_eval_finds_the_held_out_images_of_a_run_and_gives_the_same_figures(
    assert_same, finished, name
):
    assert_same(outputs.evaluation, finished(name))


@pytest.mark.since(SECOND)
@runs("didicm-photos", "didicm-folders")
def test_a_classifier_gives_the_same_novelty(assert_same, finished, data, name):
    assert_same(outputs.novelty, finished(name), data)


@runs("didicm-photos", "didicm-finetune")
def test_an_audit_lists_the_same_suspects_and_duplicates(assert_same, finished, name):
    assert all(assert_same(outputs.audit, finished(name)).values())


@runs("didicm-photos")
def test_an_onnx_classifier_is_replaced_by_one_that_gives_the_same(
    release, assert_same, finished, name
):
    shutil.copy(release.writes(outputs.exported_classifier, finished(name)) / "model.onnx", ".")
    assert_same(outputs.exported_classifier, finished(name))


@runs("aquarius", "student", "converted", where=lambda run: run.finishes)
def test_a_finished_run_draws_the_same_pictures(assert_same, finished, name):
    assert_same(outputs.pictures, finished(name), name)


@pytest.mark.parametrize("kind", PACKED)
def test_a_packed_file_draws_the_same_pictures(assert_same, packed, kind):
    assert_same(outputs.pictures, packed(kind))


@pytest.mark.parametrize("kind", ["compact", "quantized", "half-finished"])
def test_packing_a_run_today_gives_a_file_that_draws_the_same_pictures(
    release, finished, packed, kind
):
    name, flags = PACKED[kind]
    command("aquarius", "pack", finished(name), "--out", "file", *flags)
    assert_holds(outputs.pictures(Path("file")), release.returns(outputs.pictures, packed(kind)))


def test_a_saved_pipeline_draws_the_same_pictures(release, assert_same, finished):
    folder = release.writes(outputs.save_pipeline, finished("aquarius-latent"))
    assert_same(outputs.pictures, folder / "saved")


def test_the_sample_command_writes_the_same_files(assert_same, packed):
    assert_same(outputs.sampled, packed("ternary"))


@pytest.mark.since(SECOND)
def test_a_picture_is_drawn_again_from_its_record(release, packed):
    model = packed("ternary")
    flags = ["--backend", "dense", "--seed", "7", "--guidance-scale", "2", "--width", "24"]
    folder = release.writes(start, ["aquarius", "sample", model, "a ant", *flags])
    (picture,) = folder.glob("samples/*.png")
    assert_holds(outputs.redrawn(model, picture), np.asarray(Image.open(picture)))


@pytest.mark.since(SECOND)
def test_an_onnx_pipeline_has_the_same_sampler_and_graphs(assert_same, finished):
    assert_same(outputs.exported_pipeline, finished("aquarius-ternary"))


def test_a_bare_unet_gives_the_same_output(release, assert_same):
    assert_same(outputs.denoised, release.writes(outputs.save_bare_unet) / "unet.safetensors")


def test_an_import_of_the_original_gives_the_same_output(release, assert_same, models):
    (original,) = models.glob("aquarius_*.safetensors")
    folder = release.writes(start, ["aquarius", "import", original, "--out", "model"])
    assert_same(outputs.denoised, folder / "model" / "unet.safetensors")


@pytest.mark.since(SECOND)
def test_a_packed_module_gives_the_same_output(release, assert_same):
    assert_same(outputs.module_output, release.writes(outputs.save_module) / "module.safetensors")


@pytest.mark.since(SECOND)
def test_a_saved_pipeline_of_diffusers_opens_and_draws_the_same(release, assert_same, models):
    folder = release.writes(outputs.save_stock_pipeline, models / "ddpm")
    assert assert_same(outputs.stock_pictures, folder / "saved")["is a UNet"]


@runs("converted-ddpm")
def test_a_conversion_draws_the_same_in_its_source_s_pipeline(assert_same, finished, models, name):
    assert_same(outputs.stock_pictures, models / "ddpm", finished(name))
