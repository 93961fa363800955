"""Every test here needs a GPU, or the simulated one."""

import pytest
import torch


@pytest.fixture
def command(cli):
    """Run a command that must succeed, and return its standard output and standard error."""

    def run(*arguments):
        status, printed, error = cli(*arguments)
        assert status == 0, error
        return printed, error

    return run


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.append(g) or replay(g))
    return graphs
