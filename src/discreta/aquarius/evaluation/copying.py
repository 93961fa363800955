"""Each sample's nearest training image, which shows whether a model copies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from PIL import Image, ImageOps

from discreta.data.captioned import Captioned
from discreta.data.images import scan

_MOST_IMAGES, _MOST_HELD_OUT, _MOST_SIDE = 100_000, 50, 32


@dataclass(frozen=True)
class Neighbours:
    """A distance is the root mean square difference of two thumbnails, in levels out of 255."""

    images: list[Image.Image]
    distances: list[float]
    usual_distance: float
    """The median for real images that were not trained on."""
    searched: int
    total: int


def find_neighbours(
    samples: Sequence[Image.Image], train: Captioned, held_out: Captioned
) -> Neighbours:
    """Search in pixels: a copy is near in them, and a backbone would take hours on a CPU."""
    size = samples[0].size
    small = (min(_MOST_SIDE, size[0]), min(_MOST_SIDE, size[1]))

    def point(image: Image.Image) -> np.ndarray:
        return np.asarray(fit(image, small)).ravel()

    def points(data: Captioned, rows: np.ndarray) -> Iterator[np.ndarray]:
        search = "finding the nearest training images"
        return scan(lambda row: point(data.images.load(row)), rows, search)

    real = points(held_out, _some_rows(held_out, _MOST_HELD_OUT))
    queries = np.array([*map(point, samples), *real], dtype=float)
    rows, columns = _some_rows(train, _MOST_IMAGES), []
    candidates = points(train, rows)
    while batch := list(islice(candidates, 1024)):
        columns.append(torch.cdist(torch.tensor(queries), torch.tensor(np.array(batch, float))))
    least, nearest = torch.cat(columns, 1).min(1)
    levels, count = least.numpy() / queries.shape[1] ** 0.5, len(samples)
    images = [fit(train.images.load(int(rows[i])), size) for i in nearest[:count].tolist()]
    usual = float(np.median(levels[count:]))
    return Neighbours(images, levels[:count].tolist(), usual, len(rows), len(train))


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scale and crop an image to (width, height), as training does."""
    return ImageOps.fit(image, size, Image.Resampling.BICUBIC)


def _some_rows(data: Captioned, most: int) -> np.ndarray:
    """Return them in order, which is the quickest to read from shards."""
    return np.sort(np.random.default_rng(0).permutation(data.rows)[:most])
