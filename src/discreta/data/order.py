"""Which samples each step trains on. It depends on the seed and the step, and on nothing else."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from discreta.randomness import Stream


class Order(Protocol):
    @property
    def steps_per_epoch(self) -> float: ...

    def indices(self, step: int) -> np.ndarray:
        """Return the global batch of a step, counted from 0."""


class ShuffledOrder:
    """Full batches cut from an endless stream of shuffled epochs, so that none is short.

    With `repeats`, an epoch shows one image in `repeats` that many times in a row, which is
    repeated augmentation (Hoffer et al., 2020).
    """

    def __init__(self, count: int, batch_size: int, seed: int, repeats: int = 1) -> None:
        self.count, self.batch_size, self.seed, self.repeats = count, batch_size, seed, repeats
        self.steps_per_epoch = count / batch_size
        self._epoch, self._shuffled = -1, np.empty(0, dtype=np.int64)

    def indices(self, step: int) -> np.ndarray:
        positions = np.arange(step * self.batch_size, (step + 1) * self.batch_size)
        epochs, places = np.divmod(positions, self.count)
        return np.concatenate(
            [self._shuffle(int(e))[places[epochs == e] // self.repeats] for e in np.unique(epochs)]
        )

    def _shuffle(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            generator = np.random.default_rng([self.seed, Stream.ORDER, epoch])
            self._epoch, self._shuffled = epoch, generator.permutation(self.count)
        return self._shuffled


class BucketOrder:
    """Batches that each come from one bucket. An epoch shows every sample exactly once."""

    def __init__(self, buckets: Sequence[np.ndarray], sizes: Sequence[int], seed: int) -> None:
        self.buckets, self.seed = buckets, seed
        self._counts = [-(-len(b) // size) for b, size in zip(buckets, sizes, strict=True)]
        self.steps_per_epoch = sum(self._counts)
        self._epoch = -1
        self._batches: list[np.ndarray] = []

    def indices(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = np.random.default_rng([self.seed, Stream.ORDER, epoch])
            batches = [
                batch
                for bucket, count in zip(self.buckets, self._counts, strict=True)
                for batch in np.array_split(generator.permutation(bucket), count)
            ]
            self._epoch = epoch
            self._batches = [batches[i] for i in generator.permutation(len(batches))]
        return self._batches[place]
