"""A released run goes on from the same command line as if nothing had changed."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from release.cases import RUNS, STOP, run_in, runs
from release.running import command, start
from safetensors.torch import load_file

CACHES = ["runs/*/cache/**/*.npy", "cache/**/features-*/*.safetensors"]
pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass(frozen=True)
class Resumed:
    folder: Path
    steps: int
    cache_before: dict


@pytest.fixture(scope="session")
def resume(stopped, line_of, tmp_path_factory):
    """Resume a copy of a half-finished run with today's code, once for all the tests."""
    done = {}

    def once(name):
        if name not in done:
            folder = tmp_path_factory.mktemp(name)
            shutil.copytree(stopped(name), folder, dirs_exist_ok=True)
            cache = stamps(folder, *CACHES)
            rest = None if RUNS[name].finishes else RUNS[name].end - STOP
            done[name] = Resumed(folder, start(line_of(name), rest, folder).steps, cache)
        return done[name]

    return once


def stamps(folder, *patterns):
    """Return what changes when one of the files is written again, even with the same bytes."""
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def settings(folder):
    text = (run_in(folder) / "config.yaml").read_text(encoding="utf-8")
    values = yaml.safe_load(text)
    del values["version"]
    sections = {k: v if isinstance(v, dict) else {"": v} for k, v in values.items()}
    return {
        f"{k}.{key}": value for k, section in sections.items() for key, value in section.items()
    }


def assert_same_bits(run, released, *patterns):
    files = [file for pattern in patterns for file in released.glob(pattern)]
    assert files
    for file in files:
        found, expected = load_file(run / file.relative_to(released)), load_file(file)
        torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)


def last_checkpoint(name):
    return f"checkpoints/step-{RUNS[name].end:08d}.safetensors"


@runs(where=lambda run: run.end)
def test_a_half_finished_run_ends_with_the_bits_of_an_unbroken_one(unbroken, resume, name):
    resumed = resume(name)
    assert resumed.steps == RUNS[name].end - STOP
    files = last_checkpoint(name), "model/*.safetensors"
    assert_same_bits(run_in(resumed.folder), run_in(unbroken(name)), *files)


@runs(where=lambda run: run.end)
def test_a_half_finished_run_keeps_its_settings(stopped, resume, name):
    def named_from_home(folder):
        homes = str(folder), str(stopped(name))
        return {
            key: value.replace(homes[0], ".").replace(homes[1], ".")
            if isinstance(value, str)
            else value
            for key, value in settings(folder).items()
        }

    before, after = named_from_home(stopped(name)), named_from_home(resume(name).folder)
    for section, key in (("text", "encoder"), ("latents", "vae")):
        if after.get(f"{section}.{key}") == "inherited":  # the same one, without its path
            del before[f"{section}.{key}"], before[f"{section}.revision"]
    assert {key: after.get(key, "is gone") for key in before} == before


@runs("aquarius", "didicm-finetune")
def test_a_cache_is_used_and_not_computed_again(resume, name):
    resumed = resume(name)
    assert resumed.cache_before
    assert stamps(resumed.folder, *CACHES) == resumed.cache_before


@runs("didicm-csv", "aquarius-ternary", "converted-ddpm")
def test_a_finished_run_is_not_trained_or_encoded_again(unbroken, line_of, name):
    folder = shutil.copytree(unbroken(name), Path("copy"))
    cache = stamps(folder, *CACHES)
    assert start(line_of(name), cwd=folder).steps == 0
    assert_same_bits(run_in(folder), run_in(unbroken(name)), "model/*.safetensors")
    # A conversion's pictures were copied with its folder, and a cache knows files by their times.
    assert stamps(folder, *CACHES) == cache or name == "converted-ddpm"


@runs(where=lambda run: not run.end)
def test_a_frozen_run_keeps_its_model_and_is_fitted_again_when_a_key_changes(
    unbroken, line_of, name
):
    folder = shutil.copytree(unbroken(name), Path("copy"))
    run = run_in(folder)
    kept = [*CACHES, "runs/*/model/*.safetensors"]
    before = stamps(folder, *kept)
    cache = stamps(folder, *CACHES)
    assert cache
    start(line_of(name), cwd=folder)  # which evaluates it out of fold, too
    assert stamps(folder, *kept) == before
    had, has = settings(unbroken(name)), settings(folder)
    keys = [key for key in had if key.startswith(("data.", "model.", "calibration."))]
    assert {key: has[key] for key in keys} == {key: had[key] for key in keys}
    start([*line_of(name), "calibration.coverage=0.8"], cwd=folder)
    assert stamps(folder, *CACHES) == cache
    assert (run / "fit.safetensors").exists()


@runs("didicm-wide", "didicm-copies", "aquarius-wide", "aquarius-copies")
def test_the_config_of_a_run_repeats_it(unbroken, name):
    released = run_in(unbroken(name))
    words = [name.partition("-")[0], "train", "--config", released / "config.yaml"]
    command(*words, "output_dir=again", stop_after=RUNS[name].end)
    assert_same_bits(Path("again"), released, last_checkpoint(name))


def test_a_study_makes_the_same_table_from_its_stored_results(release, data):
    words = ["didicm", "study", "--config", data / "study.yaml"]
    folder = shutil.copytree(release.writes(start, words), Path("copy"))
    table = run_in(folder) / "study.csv"
    results = "runs/*/runs/*/result.json"
    expected = list(csv.DictReader(table.read_text().splitlines()))
    before = stamps(folder, results)
    assert before
    table.unlink()
    assert start(words, cwd=folder).steps == 0
    assert stamps(folder, results) == before
    found = csv.DictReader(table.read_text().splitlines())
    assert [{column: row[column] for column in expected[0]} for row in found] == expected
