"""Call a function with a release's own Discreta, and keep what it wrote and returned.

Each call has a folder in the cache, which is named after all that went into it. The folders
cannot be moved, because runs hold absolute paths and the change times of their images.
"""

import fcntl
import hashlib
import inspect
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import cache, cached_property
from importlib import metadata
from multiprocessing import get_context, set_start_method
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
COMMITS = [line.split()[0] for line in (HERE / "commits.txt").read_text().splitlines()]
CACHE = (
    Path(os.environ.get("RELEASE_EXAMPLES", "~/.cache/discreta-releases")).expanduser().resolve()
)
_LIBRARIES = "diffusers numpy onnxruntime pillow scikit-learn timm torch transformers"


def git(*words):
    done = subprocess.run(["git", *words], cwd=HERE.parents[1], capture_output=True)
    assert not done.returncode, f"{done.stderr.decode()}These tests need a clone with its history."
    return done.stdout


def use_hub(folder, set_variable=os.environ.__setitem__, set_attribute=setattr):
    """Make `folder` all that there is of the Hugging Face hub, here and in child processes."""
    from huggingface_hub import constants

    set_variable("HF_HUB_OFFLINE", "1")
    set_variable("HF_HUB_CACHE", str(folder))
    set_attribute(constants, "HF_HUB_OFFLINE", True)
    set_attribute(constants, "HF_HUB_CACHE", str(folder))


class Release:
    def __init__(self, commit, hub=None):
        self.commit = commit
        self.hub = hub

    @cached_property
    def code(self):
        """The release's checkout."""

        def unpack(folder):
            subprocess.run(["tar", "-x"], input=git("archive", self.commit), cwd=folder, check=True)

        return _kept(f"{self.commit}-code", unpack)[0]

    def writes(self, function, *arguments):
        """Return the working folder of the call. Tests may read it, and must not change it."""
        return self._call(function, arguments)[0]

    def returns(self, function, *arguments):
        return self._call(function, arguments)[1]

    def close(self):
        if "_process" in vars(self):
            self._process.shutdown()

    def _call(self, function, arguments):
        sources = inspect.getsource(inspect.getmodule(function)), (HERE / "running.py").read_text()
        inputs = repr((sources, arguments, self.hub, _machine()))
        digest = hashlib.sha256(inputs.encode()).hexdigest()[:12]
        return _kept(
            f"{self.commit}-{function.__name__}-{digest}",
            lambda folder: self._process.submit(_call_in, folder, function, arguments).result(),
        )

    @cached_property
    def _process(self):
        settings = self.code / "src", self.hub, torch.get_num_threads()
        return ProcessPoolExecutor(1, get_context("spawn"), _become_release, settings)


@cache
def _machine():
    """What the last bits of a result depend on."""
    versions = [metadata.version(name) for name in _LIBRARIES.split()]
    return sys.version, versions, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()


def _kept(name, make):
    """Return a folder of the cache and what `make` returned in it, which it is given once."""
    folder = CACHE / name
    result = CACHE / f"{name}.pickle"
    CACHE.mkdir(parents=True, exist_ok=True)
    with result.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (result.stat().st_size and folder.is_dir()):
            file.truncate(0)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            file.write(pickle.dumps(make(folder)))
        file.seek(0)
        return folder, pickle.load(file)


def _become_release(source, hub, threads):
    sys.path.insert(0, str(source))
    os.environ["PYTHONPATH"] = str(source)
    torch.set_num_threads(threads)
    set_start_method(None, force=True)  # or each loader would be spawned too, and import torch
    use_hub(hub or source / "no hub")
    import discreta

    assert Path(discreta.__file__).is_relative_to(source), "this is not the released code"


def _call_in(folder, function, arguments):
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    torch.manual_seed(0)
    with chdir(folder):
        return function(*arguments)
