"""Each release in `commits.txt` writes its examples once, and the tests open them."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

HERE = Path(__file__).resolve().parent
COMMITS = [line.split()[0] for line in (HERE / "commits.txt").read_text().splitlines()]


def pytest_ignore_collect(config):
    """These tests need git's history, so they run only when they are asked for by path."""
    asked = (Path(config.invocation_params.dir, word.partition("::")[0]) for word in config.args)
    return None if any(path.resolve().is_relative_to(HERE) for path in asked) else True


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session", params=COMMITS)
def examples(request, tmp_path_factory):
    """The folder of a release's examples, which tests may read, and must not change.

    If `RELEASE_EXAMPLES` names a folder, they are kept there for the next time. They cannot be
    moved, because a cache is named after the change times of its images.
    """
    kept = os.environ.get("RELEASE_EXAMPLES")
    home = Path(request.config.invocation_params.dir, kept) if kept else None
    root = (home or tmp_path_factory.mktemp("release")).resolve() / _name(request.param)
    if not (root / "complete").exists():
        shutil.rmtree(root, ignore_errors=True)
        _write(request.param, root)
        (root / "complete").touch()
    return root


def _name(commit):
    """Name the examples after all that they depend on, so that stale ones are never used."""
    scripts = [p.read_bytes() for p in sorted(HERE.glob("*.py")) if not p.name.startswith("test_")]
    libraries = sorted({f"{d.name} {d.version}" for d in metadata.distributions()})
    machine = (sys.version, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
    digest = hashlib.sha256(repr((scripts, libraries, machine)).encode()).hexdigest()
    return f"{commit}-{digest[:12]}"


def _write(commit, root):
    (code := root / "code").mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.fail(f"{archive.stderr.decode()}Release {commit} needs a clone with its history.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(code / "src"), str(HERE.parent)]),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),  # the order of sums depends on it
    }
    writer = [sys.executable, "-m", "release.write_examples", root]
    subprocess.run(writer, cwd=root, env=environment, check=True)
