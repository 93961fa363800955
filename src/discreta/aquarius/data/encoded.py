"""Captioned images as latents and text embeddings, which are computed once and cached."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from discreta.aquarius.config import DataSection
from discreta.aquarius.data import cache
from discreta.aquarius.data.buckets import Size, assign_buckets
from discreta.aquarius.data.cache import Compute, Shards
from discreta.aquarius.encoders.codec import Codec, to_tensor
from discreta.aquarius.encoders.text import TextEncoder
from discreta.data.captioned import Captioned
from discreta.data.images import FileImages
from discreta.errors import DiscretaError
from discreta.files import nearest_existing
from discreta.training.loading import default_workers, load_each

_TEXTS_AT_ONCE, _PIXELS_AT_ONCE = 128, 2**20


@dataclass(frozen=True)
class Encoded:
    """Where a split lies in the cache. It holds no image and no model, so it can be sent."""

    buckets: dict[Size, np.ndarray]
    """The images that train at each size."""
    latents: list[Shards]
    """For each bucket."""
    embeddings: Shards
    """For each different caption. The first is the empty one."""
    caption_ids: np.ndarray
    """Rows of `embeddings`: the first image's captions, then the second's, and so on."""
    caption_starts: np.ndarray
    factor: int
    """The pixels along a side of one latent position."""


def encode(
    splits: Sequence[Captioned],
    config: DataSection,
    run: Path,
    text: TextEncoder,
    codec: Codec,
    reserved: int = 0,
) -> list[Encoded]:
    """Put into the cache what it lacks of `splits`, and return where each lies.

    `reserved` bytes of the run's disk must stay free.
    """
    folder = Path(config.cache_dir or run / "cache").expanduser()
    shares_disk = nearest_existing(folder).stat().st_dev == nearest_existing(run).stat().st_dev
    texts = [["", *sorted({t for captions in data.captions for t in captions})] for data in splits]
    text.warn_of_losses([caption for captions in texts for caption in captions[1:]])
    results = []
    jobs: list[tuple[Shards, Compute]] = []
    for data, captions in zip(splits, texts, strict=True):
        buckets = assign_buckets(data, config, codec.factor)
        pictures = [_Pictures(data.subset(members), size) for size, members in buckets.items()]
        embedding = _embedding_job(captions, folder, text)
        latents = [_latent_job(bucket, folder, codec, text.device) for bucket in pictures]
        jobs += [embedding, *latents]
        numbers = {caption: number for number, caption in enumerate(captions)}
        ids = np.array([numbers[caption] for own in data.captions for caption in own])
        starts = np.cumsum([0, *map(len, data.captions)])
        shards = [shards for shards, _ in latents]
        results.append(Encoded(buckets, shards, embedding[0], ids, starts, codec.factor))
    cache.fill(folder, jobs, private=config.cache_dir is None, reserved=reserved * shares_disk)
    return results


@dataclass(frozen=True)
class _Pictures:
    data: Captioned
    size: Size

    def __getitem__(self, rows: range) -> Tensor:
        return to_tensor([self.data.images.load(int(self.data.rows[i])) for i in rows], self.size)


def _embedding_job(texts: list[str], folder: Path, text: TextEncoder) -> tuple[Shards, Compute]:
    tokens = text.settings.max_tokens
    row = np.dtype([("context", np.float16, (tokens, text.width)), ("mask", bool, tokens)])
    unmasked = () if text.settings.encoder_mask else ("unmasked",)
    recipe = (text.source.revision, text.settings.normalize, *unmasked)
    shards = Shards.plan(folder, recipe, map(str.encode, texts), row)
    return shards, partial(_embed, texts, text, row)


def _latent_job(
    pictures: _Pictures, folder: Path, codec: Codec, device: torch.device
) -> tuple[Shards, Compute]:
    data, (width, height) = pictures.data, pictures.size
    shape = (codec.channels, height // codec.factor, width // codec.factor)
    row = np.dtype([("latents", np.float16, shape)])
    recipe = (codec.source and codec.source.revision, width, height)
    shards = Shards.plan(folder, recipe, (data.images.stamp(int(i)) for i in data.rows), row)
    return shards, partial(_encode, pictures, codec, device, row)


def _embed(texts: list[str], text: TextEncoder, row: np.dtype, rows: range) -> Iterator[np.ndarray]:
    for start in rows[::_TEXTS_AT_ONCE]:
        context, mask = text(texts[start : min(rows.stop, start + _TEXTS_AT_ONCE)])
        yield _records(row, context=context, mask=mask)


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
