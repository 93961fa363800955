"""A released model gives what it gave."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from release import outputs
from release.cases import CLASSIFIERS, FILES, PIPELINES, run_in
from release.running import command

# Room for sums in another order, and no more: 1e-5 is a 400th of a grey level.
TOLERANCE = 1e-5
pytestmark = pytest.mark.filterwarnings("ignore:.*words that the encoder lacks")


def assert_as_released(found, examples, name):
    with np.load(examples / "expected" / f"{name}.npz") as released:
        assert found.keys() == set(released)
        for key, expected in released.items():
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found[key], expected, 0, TOLERANCE, False, key)
            else:
                np.testing.assert_array_equal(found[key], expected, key)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_the_same_probabilities_and_sets(examples, name):
    found = outputs.predictions(run_in(examples / "ended" / name), examples / "data")
    assert_as_released(found, examples, f"predict-{name}")


def test_eval_finds_the_held_out_images_of_a_run_and_gives_the_same_figures(examples):
    run = shutil.copytree(run_in(examples / "ended" / "didicm-csv"), Path("run"))
    assert_as_released(outputs.evaluation(run), examples, "eval")


@pytest.mark.parametrize("name", PIPELINES)
def test_a_finished_run_draws_the_same_pictures(examples, name):
    assert_as_released(outputs.pictures(run_in(examples / "ended" / name)), examples, f"run-{name}")


@pytest.mark.parametrize("name", FILES)
def test_a_packed_file_draws_the_same_pictures(examples, name):
    found = outputs.pictures(examples / "files" / f"{name}.safetensors")
    assert_as_released(found, examples, f"file-{name}")


@pytest.mark.parametrize("name", ["compact", "quantized", "half-finished"])
def test_packing_a_run_today_gives_a_file_that_draws_the_same_pictures(examples, name):
    state, run, flags = FILES[name]
    command("aquarius", "pack", run_in(examples / state / run), "--out", "file", *flags)
    assert_as_released(outputs.pictures(Path("file")), examples, f"file-{name}")


def test_the_sample_command_writes_the_same_files(examples):
    found = outputs.sampled(examples / "files" / "ternary.safetensors")
    assert_as_released(found, examples, "sample")


def test_a_bare_unet_gives_the_same_output(examples):
    assert_as_released(outputs.denoised(examples / "files" / "bare.safetensors"), examples, "bare")
