import pytest
import torch

from discreta.aquarius.lowbit.backends.native import library


@pytest.fixture(params=library.available_paths())
def kernel(request, monkeypatch):
    """The library of each path that this machine runs."""
    monkeypatch.setenv(library.PATH_VARIABLE, request.param)
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield library.load()
    torch.set_num_threads(threads)
