"""The processes of a run: one, or the ranks that torchrun started."""

import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from discreta.console import warn
from discreta.devices import resolve_device
from discreta.errors import DiscretaError

T = TypeVar("T")
MAY_BE_UNUSED = "_may_leave_parameters_unused"


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None
    """A gloo group for everything but gradients; None outside torchrun.

    It never waits for the GPU, and it fails as soon as a peer's process dies, so it can afford
    a timeout long enough for the first rank to encode a large data set.
    """

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def largest(self, value: int) -> int:
        if self.size == 1:
            return value
        tensor = torch.tensor(value)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return int(tensor)

    def wait(self) -> None:
        """Wait for the other ranks, however slow. A GPU's exchange gives up after ten minutes."""
        if self.size > 1:
            dist.barrier(self.control)

    def on_first(self, function: Callable[[], T]) -> T:
        """Run `function` on the first rank; give every rank its result or its `DiscretaError`."""
        if self.size == 1:
            return function()
        try:
            outcome: Any = function() if self.rank == 0 else None
        except DiscretaError as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, DiscretaError):
            raise outcome
        return outcome

    def keep_on_first(self, make: Callable[[], T]) -> T | None:
        """Like `on_first`, but the result stays on the first rank, and the others get None."""
        made: list[T] = []
        self.on_first(lambda: made.append(make()))
        return made[0] if made else None

    def feed_first(self, consume: Callable[[Iterator[T]], object], items: Iterator[T]) -> None:
        """Call `consume(items)` on the first rank, where making an item takes all the ranks."""

        def in_step() -> Iterator[T]:
            for item in items:
                yield item
                self.wait()

        def to_the_end() -> None:
            try:
                consume(paced)
            finally:  # even if it fails, for the others are waiting
                deque(paced, maxlen=0)

        paced = in_step()
        if self.rank:
            deque(paced, maxlen=0)
        self.on_first(to_the_end)

    def share(self, count: int) -> np.ndarray:
        """Return this rank's run of the indices below `count`. Each falls to exactly one rank."""
        return np.array_split(np.arange(count), self.size)[self.rank]

    def synchronised(self, model: nn.Module) -> nn.Module:
        """Return `model` with batch statistics that span the ranks, which only GPUs can do."""
        if self.size == 1:
            return model
        if self.device.type != "cuda":
            warn("train.sync_batch_norm needs GPUs, so each rank keeps its own batch statistics")
            return model
        # torch's own converter drops the activation inside timm's BatchNormAct2d.
        from timm.layers import convert_sync_batchnorm

        return convert_sync_batchnorm(model)

    def parallel(self, model: nn.Module) -> nn.Module:
        if self.control is None:
            return model
        search = may_leave_parameters_unused(model)
        return nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, find_unused_parameters=search
        )


def allow_unused_parameters(module: nn.Module) -> None:
    """Mark a module whose passes may skip parameters. Ranks then search for them at each step."""
    setattr(module, MAY_BE_UNUSED, True)


def may_leave_parameters_unused(model: nn.Module) -> bool:
    return any(getattr(module, MAY_BE_UNUSED, False) for module in model.modules())


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    device = resolve_device(device_name)
    if "LOCAL_RANK" not in os.environ:
        yield World(device)
        return
    if device.type == "mps":
        device = torch.device("cpu")  # gloo cannot exchange MPS tensors
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
    with torch.cuda.device(device if device.type == "cuda" else -1), _joined(device) as world:
        yield world


@contextmanager
def _joined(device: torch.device) -> Iterator[World]:
    ours = not dist.is_initialized()
    if ours:
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore(_fresh_prefix(store, rank, size), store),
            rank=rank,
            world_size=size,
        )
    finished = False
    try:
        control = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        yield World(device, dist.get_rank(), dist.get_world_size(), control)
        finished = True
    finally:
        # After an error on one rank, NCCL's shutdown would wait for the others.
        if ours and (finished or device.type != "cuda"):
            dist.destroy_process_group()


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree with the other living ranks on a name that no earlier attempt has used.

    torchrun's store outlives a restart, with the dead ranks' addresses still in it, and its
    count of restarts differs between nodes. So the first rank answers each rank's random token.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"token/{rank}", token)
        prefix = store.get(f"answer/{token}").decode()
        store.add(f"agreed/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while store.add(f"agreed/{token}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise DiscretaError(f"not all of the {size} ranks joined in time")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'token/{other}').decode()}", token)
        time.sleep(0.05)
    return token
