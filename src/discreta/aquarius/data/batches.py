"""Training batches, read from cached latents and text embeddings."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from discreta.aquarius.config import Config
from discreta.aquarius.data.buckets import Size, assign_buckets
from discreta.aquarius.data.cache import Compute, Shards
from discreta.aquarius.diffusion.process import TRAIN_STEPS
from discreta.aquarius.encoders.codec import Codec, to_tensor
from discreta.aquarius.encoders.text import TextEncoder
from discreta.data.captioned import Captioned
from discreta.data.images import FileImages
from discreta.data.order import BucketOrder, Order, ShuffledOrder
from discreta.errors import DiscretaError
from discreta.training.loading import default_workers, load_each
from discreta.training.task import Batch

_TEXTS_AT_ONCE, _PIXELS_AT_ONCE = 128, 2**20


class CachedBatches:
    """Call `jobs` for what the cache must hold before any batch is loaded."""

    def __init__(
        self, data: Captioned, config: Config, folder: Path, text: TextEncoder, codec: Codec
    ) -> None:
        self.seed, self.dropout = config.seed, config.diffusion.caption_dropout
        self.buckets = assign_buckets(data, config.data, codec.factor)
        self.order = _order(self.buckets, config, codec.factor)
        self.reads_files = codec.source is not None  # pixels are for small images

        self.texts = ["", *sorted({text for captions in data.captions for text in captions})]
        numbers = {text: number for number, text in enumerate(self.texts)}
        self._caption_ids = np.array([numbers[text] for texts in data.captions for text in texts])
        self._caption_starts = np.cumsum([0, *map(len, data.captions)])
        tokens = config.text.max_tokens
        row = np.dtype([("context", np.float16, (tokens, text.width)), ("mask", bool, tokens)])
        recipe = (text.source.revision, config.text.normalize)
        self._embeddings = Shards.plan(folder, recipe, map(str.encode, self.texts), row)

        self._latents: list[Shards] = []
        self._bucket_of, self._place_of = np.empty((2, len(data)), np.int64)
        for number, ((width, height), members) in enumerate(self.buckets.items()):
            shape = (codec.channels, height // codec.factor, width // codec.factor)
            stamps = (data.images.stamp(int(row)) for row in data.rows[members])
            made_by = (codec.source and codec.source.revision, width, height)
            row = np.dtype([("latents", np.float16, shape)])
            self._latents.append(Shards.plan(folder, made_by, stamps, row))
            self._bucket_of[members], self._place_of[members] = number, np.arange(len(members))

    def jobs(
        self, data: Captioned, text: TextEncoder, codec: Codec
    ) -> list[tuple[Shards, Compute]]:
        jobs: list[tuple[Shards, Compute]] = [(self._embeddings, partial(self._embed, text))]
        for shards, (size, members) in zip(self._latents, self.buckets.items(), strict=True):
            pictures = _Pictures(data.subset(members), size)
            jobs.append((shards, partial(_encode, pictures, codec, text.device, shards.row)))
        return jobs

    def _embed(self, text: TextEncoder, rows: range) -> Iterator[np.ndarray]:
        for start in rows[::_TEXTS_AT_ONCE]:
            context, mask = text(self.texts[start : min(rows.stop, start + _TEXTS_AT_ONCE)])
            yield _records(self._embeddings.row, context=context, mask=mask)

    def load(self, step: int, indices: np.ndarray, part: slice) -> Batch:
        return self._draw(np.random.default_rng([self.seed, 8, step]), indices, part, self.dropout)

    def fixed(self, indices: np.ndarray) -> Batch:
        """Return a batch in which each image has the caption and noise that it always has."""
        singles = [
            self._draw(np.random.default_rng([self.seed, 9, i]), np.array([i]), slice(1), 0)
            for i in indices
        ]
        return {name: torch.cat([single[name] for single in singles]) for name in singles[0]}

    def _draw(
        self, generator: np.random.Generator, indices: np.ndarray, part: slice, dropout: float
    ) -> Batch:
        """Return a part of a batch from one bucket, with randomness drawn for the whole of it."""
        count, starts = len(indices), self._caption_starts
        captions = self._caption_ids[generator.integers(starts[indices], starts[indices + 1])]
        captions[generator.random(count) < dropout] = 0
        latents = self._latents[self._bucket_of[indices[0]]][self._place_of[indices[part]]]
        embedded, clean = self._embeddings[captions[part]], latents["latents"]
        arrays = {
            "latents": clean,
            "context": embedded["context"],
            "mask": embedded["mask"],
            "timesteps": generator.integers(TRAIN_STEPS, size=count)[part],
            "noise": generator.standard_normal((count, *clean.shape[1:]), np.float32)[part],
        }
        return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}


def batch_size_at(size: Size, config: Config, factor: int) -> int:
    most, budget = config.train.batch_size, config.train.latent_pixels
    return max(1, min(most, budget * factor**2 // (size[0] * size[1]))) if budget else most


def _order(buckets: dict[Size, np.ndarray], config: Config, factor: int) -> Order:
    sizes = [batch_size_at(size, config, factor) for size in buckets]
    if len(buckets) > 1:
        return BucketOrder(list(buckets.values()), sizes, config.seed)
    return ShuffledOrder(sum(map(len, buckets.values())), sizes[0], config.seed)


@dataclass(frozen=True)
class _Pictures:
    data: Captioned
    size: Size

    def __getitem__(self, rows: range) -> Tensor:
        return to_tensor([self.data.images.load(int(self.data.rows[i])) for i in rows], self.size)


def _encode(
    pictures: _Pictures, codec: Codec, device: torch.device, row: np.dtype, rows: range
) -> Iterator[np.ndarray]:
    size = max(1, min(256, _PIXELS_AT_ONCE // (pictures.size[0] * pictures.size[1])))
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    workers = default_workers(
        isinstance(pictures.data.images, FileImages) and len(batches) > 8, device
    )
    for images in load_each(pictures, batches, workers):
        yield _records(row, latents=codec.encode(images.to(device)))


def _records(row: np.dtype, **columns: Tensor) -> np.ndarray:
    records = np.empty(len(next(iter(columns.values()))), row)
    for name, column in columns.items():
        if not column.half().isfinite().all():
            raise DiscretaError(f"an encoder's output ({name}) is not finite in 16 bits")
        records[name] = column.cpu().numpy()
    return records
