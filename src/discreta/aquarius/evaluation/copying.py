"""Whether a model copies: each sample's nearest training image, and the detail that they share.

Nearness in pixels cannot decide alone, because a flat or blurred picture is near to everything.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from PIL import Image, ImageOps

from discreta.data.captioned import Captioned
from discreta.data.images import scan

_MOST_IMAGES = 100_000
_MOST_HELD_OUT = 100
_MOST_SIDE = 32
_FAINT_DETAIL = 1.0  # in levels out of 255; two pictures with no more than this share nothing
_LEAST_BAR = 0.9
_MOST_BAR = 0.98


@dataclass(frozen=True)
class Neighbours:
    images: list[Image.Image]
    likenesses: list[float]
    """Of each sample to its image, as `likeness` measures it."""
    bar: float
    """The likeness above which a sample counts as a copy."""
    searched: int
    total: int

    @property
    def metrics(self) -> dict[str, int]:
        return {
            "copies": sum(value > self.bar for value in self.likenesses),
            "copies_count": len(self.images),
            "copies_searched": self.searched,
        }


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Return how much detail two pictures [H, W, 3] share: 1 for all, and 0 for none.

    It is 2 a·b / (|a|² + |b|²), of the differences between adjacent pixels. Unlike a correlation,
    it falls when one picture has the other's edges, but weaker.
    """
    a, b = (
        np.concatenate([np.diff(pixels.astype(float), axis=axis).ravel() for axis in (0, 1)])
        for pixels in (first, second)
    )
    return float(2 * a @ b / (a @ a + b @ b + max(1, a.size) * _FAINT_DETAIL**2))


def find_neighbours(
    samples: Sequence[Image.Image], train: Captioned, held_out: Captioned, crop: bool = False
) -> Neighbours:
    """Search in pixels: a copy is near in them, and a backbone would take hours on a CPU."""
    size = samples[0].size
    small = (min(_MOST_SIDE, size[0]), min(_MOST_SIDE, size[1]))

    def thumbnail(image: Image.Image) -> np.ndarray:
        return np.asarray(as_trained(image, size, crop).resize(small, Image.Resampling.BICUBIC))

    def thumbnails(data: Captioned) -> Iterator[np.ndarray]:
        search = "finding the nearest training images"
        return scan(lambda row: thumbnail(data.images.load(row)), data.rows, search)

    real = thumbnails(held_out.some(_MOST_HELD_OUT))
    queries = np.array([*map(thumbnail, samples), *real])
    searched = train.some(_MOST_IMAGES)
    places, nearest = _nearest(queries, thumbnails(searched))
    alike = [likeness(*pair) for pair in zip(queries, nearest, strict=True)]
    count = len(samples)
    # In some data, such as trousers on black, different images are much alike. The bar lies
    # halfway from the 95th percentile of the held-out images to a perfect copy.
    bar = float(np.clip((1 + np.quantile(alike[count:], 0.95)) / 2, _LEAST_BAR, _MOST_BAR))
    rows = searched.rows[places[:count]].tolist()
    images = [as_trained(train.images.load(row), size, crop) for row in rows]
    return Neighbours(images, alike[:count], bar, len(searched), len(train))


def as_trained(image: Image.Image, size: tuple[int, int], crop: bool) -> Image.Image:
    """Scale an image to (width, height): all of it, or with `crop` its centre."""
    method = Image.Resampling.BICUBIC
    return ImageOps.fit(image, size, method) if crop else image.resize(size, method)


def _nearest(queries: np.ndarray, images: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest image or mirror image, by its place and by its pixels."""
    points = torch.tensor(queries).flatten(1).float()
    least = np.full(len(queries), np.inf)
    places = np.zeros(len(queries), int)
    nearest = np.zeros_like(queries)
    start = 0
    while batch := list(islice(images, 1024)):
        plain = np.array(batch)
        both = np.concatenate([plain, plain[:, :, ::-1]])
        found = torch.cdist(points, torch.tensor(both).flatten(1).float()).min(1)
        distances, indices = found.values.numpy(), found.indices.numpy()
        is_nearer = distances < least
        least[is_nearer] = distances[is_nearer]
        places[is_nearer] = start + indices[is_nearer] % len(batch)
        nearest[is_nearer] = both[indices[is_nearer]]
        start += len(batch)
    return places, nearest
