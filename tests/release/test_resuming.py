"""A released run goes on from the same command line as if nothing had changed."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from release.cases import RUNS, STOP, run_in, study_words
from release.running import command
from safetensors.torch import load_file

AQUARIUS = [name for name, run in RUNS.items() if run.model == "aquarius"]


@dataclass(frozen=True)
class Resumed:
    run: Path
    steps: int
    cache_before: dict


@pytest.fixture(scope="session")
def resume(examples, tmp_path_factory):
    """Resume a copy of a half-finished run with today's code, once for all the tests."""
    done = {}

    def once(name):
        if name not in done:
            case, folder = RUNS[name], tmp_path_factory.mktemp(name)
            shutil.copytree(examples / "stopped" / name, folder, dirs_exist_ok=True)
            cache = stamps(folder, "runs/*/cache/*.npy")
            rest = None if case.finishes else case.end - STOP
            outcome = command(*case.words(examples / "data"), cwd=folder, stop_after=rest)
            done[name] = Resumed(run_in(folder), outcome.steps, cache)
        return done[name]

    return once


def stamps(folder, pattern):
    """Return what changes when one of the files is written again, even with the same bytes."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob(pattern)}


def settings(run):
    values = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
    sections = {k: v if isinstance(v, dict) else {"": v} for k, v in values.items()}
    return {
        f"{k}.{key}": value for k, section in sections.items() for key, value in section.items()
    }


def assert_same_bits(file, released):
    found, expected = load_file(file), load_file(released)
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_half_finished_run_ends_with_the_bits_of_an_unbroken_one(examples, resume, name):
    resumed, unbroken, case = resume(name), run_in(examples / "ended" / name), RUNS[name]
    assert resumed.steps == case.end - STOP
    files = [unbroken / "checkpoints" / f"step-{case.end:08d}.safetensors"]
    if case.finishes:
        files.append(next(unbroken.glob("model/*.safetensors")))
    for file in files:
        assert_same_bits(resumed.run / file.relative_to(unbroken), file)


@pytest.mark.parametrize("name", RUNS)
def test_a_half_finished_run_keeps_its_settings(examples, resume, name):
    before, after = settings(run_in(examples / "stopped" / name)), settings(resume(name).run)
    assert {key: after.get(key, "is gone") for key in before} == before


@pytest.mark.parametrize("name", AQUARIUS)
def test_a_cache_is_used_and_not_computed_again(resume, name):
    resumed = resume(name)
    assert resumed.cache_before
    assert stamps(resumed.run, "cache/**/*.npy") == resumed.cache_before


@pytest.mark.parametrize("name", ["didicm-csv", "aquarius-ternary"])
def test_a_finished_run_is_not_trained_again(examples, name):
    folder = shutil.copytree(examples / "ended" / name, Path("copy"))
    assert command(*RUNS[name].words(examples / "data"), cwd=folder).steps == 0
    (model,) = run_in(examples / "ended" / name).glob("model/*.safetensors")
    assert_same_bits(run_in(folder) / "model" / model.name, model)


def test_a_study_makes_the_same_table_from_its_stored_results(examples):
    folder = shutil.copytree(examples / "study", Path("copy"))
    table, results = run_in(folder) / "study.csv", "runs/*/runs/*/result.json"
    expected = list(csv.DictReader(table.read_text().splitlines()))
    before = stamps(folder, results)
    assert before
    table.unlink()
    assert command(*study_words(examples / "data"), cwd=folder).steps == 0
    assert stamps(folder, results) == before
    found = csv.DictReader(table.read_text().splitlines())
    assert [{column: row[column] for column in expected[0]} for row in found] == expected
