"""Loading batches, in worker processes if wanted, as a function of the step alone."""

import os
import signal
import sys
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import torch
from torch.utils.data import DataLoader

from discreta.errors import DiscretaError
from discreta.randomness import Stream, seed_globals
from discreta.startup import granted_cores
from discreta.training.task import Batch, Batches


class StepParts:
    """One rank's parts of each step's batch, each with its share of the step's loss."""

    def __init__(self, batches: Batches, seed: int, rank: int, ranks: int, parts: int) -> None:
        self.batches, self.seed = batches, seed
        self.rank, self.ranks, self.parts = rank, ranks, parts

    def __getitem__(self, step: int) -> list[tuple[float, Batch]]:
        indices = self.batches.order.indices(step)
        count, shards = len(indices), self.ranks * self.parts
        loaded = []
        for shard in range(self.rank * self.parts, (self.rank + 1) * self.parts):
            start, stop = count * shard // shards, count * (shard + 1) // shards
            # Every rank must join every exchange, so one with no sample gives one no weight.
            part = slice(start, stop) if stop > start else slice(0, 1)
            seed_globals(self.seed, Stream.AUGMENTATION, step, shard)
            loaded.append(((stop - start) / count, self.batches.load(step, indices, part)))
        return loaded


def default_workers(reads_files: bool, device: torch.device) -> int:
    """Return a count of workers. On the CPU, they would mostly take cores from the model."""
    if device.type != "cuda" and sys.platform != "linux":
        return 0  # without fork, workers cannot see a notebook's classes
    cores = granted_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(8, cores // (2 if device.type == "cuda" else 4) or 1) if reads_files else 0


def load_each(
    items: Any, keys: Sequence[Any], workers: int, pin: bool = False
) -> Generator[Any, None, None]:
    """Yield `items[key]` for each key in order, loading ahead in `workers` processes."""
    if not workers:
        yield from (items[key] for key in keys)
        return
    wanted = True
    loader: DataLoader[Any] = DataLoader(
        _ErrorsAsValues(items),
        batch_size=None,
        sampler=takewhile(lambda _: wanted, keys),
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    loaded: Any = iter(loader)
    try:
        for item in loaded:
            if isinstance(item, DiscretaError):
                raise item
            yield item
    except (GeneratorExit, DiscretaError):
        wanted = False
        with suppress(Exception):
            for _ in loaded:  # a worker that is shut down with a batch in flight aborts, noisily
                pass
        raise
    finally:
        # A traceback keeps the loader alive until exit, where Python would send the workers
        # SIGTERM, which they ignore, and then wait for them for ever.
        loaded._shutdown_workers()
        for worker in loaded._workers:
            worker.kill()


class _ErrorsAsValues(torch.utils.data.Dataset[Any]):
    """Carries a user's error out of a worker; torch would put a traceback in its message."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.items[key]
        except DiscretaError as error:
            return error


def _leave_signals_to_parent(_: int) -> None:
    """Ctrl-C and Slurm signal a whole job, but the parent needs its workers to end the step."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
