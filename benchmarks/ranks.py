"""Ranks on the CPU, forked from a process that has done the slow imports."""

import os
import socket
import time
from collections.abc import Callable

import torch
from kill_and_resume import forked


def _as_rank(rank: int, size: int, port: int, function: Callable, arguments: tuple) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    function(*arguments)


def free_port() -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def on_ranks(size: int, function: Callable, *arguments: object, seconds: float = 150) -> list:
    """Call `function` in each of `size` ranks, and return their exit codes."""
    port, deadline = free_port(), time.monotonic() + seconds
    ranks = [forked(_as_rank, rank, size, port, function, arguments) for rank in range(size)]
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
        rank.kill()
        rank.join()
    return [rank.exitcode for rank in ranks]
