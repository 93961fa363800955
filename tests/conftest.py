import signal

import huggingface_hub.constants
import pytest
import simulated_cuda
import torch
from support import aquarius_config, didicm_config, write_captioned, write_classes

from discreta.cli import main


def pytest_addoption(parser):
    parser.addoption("--simulate-cuda", action="store_true", help="stand in for a missing GPU")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the processes that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("simulate_cuda") and not simulated_cuda.obstacle():
        simulated_cuda.install()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep what runs remember out of the user's cache. The hub's models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.hookimpl(tryfirst=True)  # before any fixture trains a model
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if item.config.getoption("simulate_cuda"):
            pytest.skip(f"no simulated device: {simulated_cuda.obstacle()}")
        pytest.skip("needs a CUDA GPU")
    if (mark := item.get_closest_marker("real_gpu")) and simulated_cuda.is_installed():
        pytest.skip(f"the simulated device has no {mark.args[0]}")


@pytest.fixture(autouse=True)
def _seeded_and_out_of_the_checkout(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run a command; return its exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("classes"), ["<b>x", "=A1", "01"], each=20)


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    return write_captioned(tmp_path_factory.mktemp("captioned"), "jsonl")


@pytest.fixture(scope="session")
def didicm_run(tmp_path_factory, classes):
    """A finished run that tests may read, and must not change."""
    from discreta import didicm

    keys = {"train.steps": 60, "optimizer.lr": 0.01, "data.calibration_share": 0.2}
    return didicm.train(didicm_config(tmp_path_factory.mktemp("didicm"), classes, keys))


@pytest.fixture(scope="session")
def aquarius_run(tmp_path_factory, classes):
    """A finished run that tests may read, and must not change."""
    from discreta import aquarius

    keys = {"train.steps": 30, "train.log_every": 10, "train.checkpoint_every": 15}
    return aquarius.train(aquarius_config(tmp_path_factory.mktemp("aquarius"), classes, keys))
