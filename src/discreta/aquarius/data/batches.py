"""Training batches, read from cached latents and text embeddings."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from discreta.aquarius.config import TextSection, TrainSection
from discreta.aquarius.data.buckets import Size
from discreta.aquarius.data.encoded import Encoded
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.data.order import BucketOrder, Order, ShuffledOrder
from discreta.randomness import Stream
from discreta.training.task import Batch


class CachedBatches:
    def __init__(
        self,
        data: Encoded,
        train: TrainSection,
        seed: int,
        caption_dropout: float = 0,
        reads_files: bool = False,
        *,
        process: Process,
    ) -> None:
        self.data = data
        self.seed = seed
        self.dropout = caption_dropout
        self.process = process
        self.reads_files = reads_files
        self.batch_sizes = [_batch_size(size, train, data.factor) for size in data.buckets]
        buckets = list(data.buckets.values())
        count = len(data.caption_starts) - 1
        self.order: Order = (
            BucketOrder(buckets, self.batch_sizes, seed)
            if len(buckets) > 1
            else ShuffledOrder(count, self.batch_sizes[0], seed)
        )
        self._is_padded = [bucket.is_padded for bucket in data.frames]
        self._bucket_of, self._place_of = np.empty((2, count), np.int64)
        for number, members in enumerate(buckets):
            self._bucket_of[members] = number
            self._place_of[members] = np.arange(len(members))

    def load(self, step: int, indices: np.ndarray, part: slice) -> Batch:
        generator = np.random.default_rng([self.seed, Stream.TRAINING_NOISE, step])
        return self._draw(generator, indices, part, self.dropout)

    def fixed(self, indices: np.ndarray) -> Batch:
        """Return a batch in which each image has the caption and noise that it always has."""
        generators = {
            i: np.random.default_rng([self.seed, Stream.VALIDATION_NOISE, i]) for i in indices
        }
        singles = [self._draw(generators[i], np.array([i]), slice(1), 0) for i in indices]
        return {
            name: pad_sequence([single[name][0] for single in singles], batch_first=True)
            if name in Conditioning._fields
            else torch.cat([single[name] for single in singles])
            for name in singles[0]
        }

    def empty_caption(self, device: torch.device) -> Batch:
        return {k: torch.tensor(v.copy(), device=device) for k, v in self._texts([0]).items()}

    def _texts(self, captions: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        if self.data.embeddings is None:
            return {}
        rows = self.data.embeddings[np.asarray(captions)]
        return {name: rows[name] for name in Conditioning._fields}

    def _draw(
        self, generator: np.random.Generator, indices: np.ndarray, part: slice, dropout: float
    ) -> Batch:
        """Return a part of a batch from one bucket, with randomness drawn for the whole of it."""
        count = len(indices)
        starts = self.data.caption_starts
        captions = self.data.caption_ids[generator.integers(starts[indices], starts[indices + 1])]
        captions[generator.random(count) < dropout] = 0
        bucket = self._bucket_of[indices[0]]
        places = self._place_of[indices[part]]
        clean = self.data.latents[bucket][places]["latents"]
        arrays = {
            "latents": clean,
            **self._texts(captions[part]),
            "timesteps": self.process.draw_timesteps(generator, count)[part],
            "noise": generator.standard_normal((count, *clean.shape[1:]), np.float32)[part],
        }
        if self._is_padded[bucket]:
            arrays["region"] = self.data.frames[bucket].regions(places, self.data.factor)
        return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}


def conditioning(batch: Batch, settings: TextSection) -> Conditioning:
    if "context" not in batch:
        return Conditioning()
    return Conditioning(batch["context"].float(), batch["mask"] if settings.mask else None)


def _batch_size(size: Size, train: TrainSection, factor: int) -> int:
    most, budget = train.batch_size, train.latent_pixels
    return max(1, min(most, budget * factor**2 // (size[0] * size[1]))) if budget else most
