import multiprocessing
import os

import pytest
import torch

from discreta.training.loading import default_workers, load_each


def test_an_exception_in_a_worker_leaves_no_process_for_the_exit_to_wait_on():
    before = set(multiprocessing.active_children())
    with pytest.raises(KeyError) as held:  # as an uncaught one is held, with its traceback
        list(load_each({0: 0, 2: 2}, [0, 1, 2], workers=2))
    left = set(multiprocessing.active_children()) - before
    for worker in left:
        worker.kill()
    assert "KeyError: 1" in str(held.value)
    assert not left


def test_the_count_of_workers_follows_the_cores_that_the_job_was_granted(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    assert default_workers(True, torch.device("cuda")) == 2
