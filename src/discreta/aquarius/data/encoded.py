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
from discreta.aquarius.data.buckets import Bucket, Size
from discreta.aquarius.data.cache import Compute, Shards, records
from discreta.aquarius.data.embeddings import Embeddings, plan_embeddings
from discreta.aquarius.encoders.codec import Codec, to_tensor
from discreta.aquarius.encoders.text import TextEncoder
from discreta.data.captioned import Captioned
from discreta.data.images import FileImages
from discreta.files import nearest_existing
from discreta.training.loading import default_workers, load_each

_PIXELS_AT_ONCE = 2**20
DECODING_KEYS = {"pixel_range", "page", "legacy_pixels"}
"""The keys under `data` that decide which pixels a file gives."""


@dataclass(frozen=True)
class Encoded:
    """Where a split lies in the cache. It holds no image and no model, so it can be sent."""

    frames: list[Bucket]
    latents: list[Shards]
    """For each of `frames`."""
    embeddings: Embeddings | None
    """For each different caption. The first is the empty one. None if no text is taken."""
    caption_ids: np.ndarray
    """Rows of `embeddings`: the first image's captions, then the second's, and so on."""
    caption_starts: np.ndarray
    factor: int
    """The pixels along a side of one latent position."""

    @property
    def buckets(self) -> dict[Size, np.ndarray]:
        """The images that train at each size."""
        return {bucket.size: bucket.members for bucket in self.frames}


def encode(
    splits: Sequence[tuple[Captioned, list[Bucket]]],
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
    results = []
    jobs: list[tuple[Shards, Compute]] = []
    for data, buckets in splits:
        captions = ["", *sorted({caption for own in data.captions for caption in own})]
        embeddings, embedding_jobs = plan_embeddings(captions, folder, text)
        pictures = [_Pictures(data.subset(bucket.members), bucket) for bucket in buckets]
        latents = [_latent_job(own, folder, codec, text.device) for own in pictures]
        jobs += [*embedding_jobs, *latents]
        numbers = {caption: number for number, caption in enumerate(captions)}
        ids = np.array([numbers[caption] for own in data.captions for caption in own])
        starts = np.cumsum([0, *map(len, data.captions)])
        shards = [shards for shards, _ in latents]
        results.append(Encoded(buckets, shards, embeddings, ids, starts, codec.factor))
    cache.fill(folder, jobs, private=config.cache_dir is None, reserved=reserved * shares_disk)
    return results


@dataclass(frozen=True)
class _Pictures:
    data: Captioned
    bucket: Bucket

    def __getitem__(self, rows: range) -> Tensor:
        images, own = self.data.images, self.data.rows
        framed = [self.bucket.framed(images.load(int(own[i])), i) for i in rows]
        return to_tensor(framed, self.bucket.size)

    def stamps(self) -> Iterator[bytes]:
        """Yield bytes for each image that change whenever it does, or its place in the frame."""
        boxes = self.bucket.boxes
        for member, row in enumerate(self.data.rows):
            place = b"" if boxes is None else boxes[member].tobytes()
            yield self.data.images.stamp(int(row)) + place


def _latent_job(
    pictures: _Pictures, folder: Path, codec: Codec, device: torch.device
) -> tuple[Shards, Compute]:
    width, height = pictures.bucket.size
    shape = (codec.channels, height // codec.factor, width // codec.factor)
    row = np.dtype([("latents", np.float16, shape)])
    recipe = (codec.source and codec.source.identity, width, height)
    shards = Shards.plan(folder, recipe, pictures.stamps(), row)
    return shards, partial(_encode, pictures, codec, device, row)


def _encode(
    pictures: _Pictures, codec: Codec, device: torch.device, row: np.dtype, rows: range
) -> Iterator[np.ndarray]:
    width, height = pictures.bucket.size
    size = max(1, min(256, _PIXELS_AT_ONCE // (width * height)))
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    workers = default_workers(
        isinstance(pictures.data.images, FileImages) and len(batches) > 8, device
    )
    for images in load_each(pictures, batches, workers):
        yield records(row, latents=codec.encode(images.to(device)))
