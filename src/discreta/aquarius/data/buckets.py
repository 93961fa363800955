"""Aspect buckets: the size at which each image trains, and its place in a frame of that size."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from discreta.aquarius.config import DataSection
from discreta.data.captioned import Captioned
from discreta.data.images import scan
from discreta.errors import DiscretaError

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom

# A batch comes from one bucket, so a shape with few images shares a bucket with its neighbours.
_ENOUGH_IMAGES = 32
_ENOUGH_SHARE = 0.25


@dataclass(frozen=True)
class Bucket:
    size: Size
    members: np.ndarray
    """Indices into the split."""
    boxes: np.ndarray | None
    """[members, 4]: the pixels that each image fills. None if images are cropped to fill all."""

    @property
    def is_padded(self) -> bool:
        return self.boxes is not None and bool((self.boxes != (0, 0, *self.size)).any())

    def framed(self, image: Image.Image, member: int) -> Image.Image:
        """Return the bucket's image number `member` at the bucket's size.

        The padding repeats the image's edge: a hard border would reach into a VAE's latents.
        """
        if self.boxes is None:
            return ImageOps.fit(image, self.size, Image.Resampling.BICUBIC)
        left, top, right, bottom = self.boxes[member].tolist()
        scaled = image.resize((right - left, bottom - top), Image.Resampling.BICUBIC)
        if scaled.size == self.size:
            return scaled
        margins = (top, self.size[1] - bottom), (left, self.size[0] - right), (0, 0)
        return Image.fromarray(np.pad(np.asarray(scaled), margins, mode="edge"))

    def regions(self, members: np.ndarray, factor: int) -> np.ndarray:
        """Return a mask [B, 1, H, W] of the latent positions that hold these members' images."""
        assert self.boxes is not None
        left, top, right, bottom = self.boxes[members].T[..., None, None, None]
        columns = np.arange(0, self.size[0], factor)
        rows = np.arange(0, self.size[1], factor)[:, None]
        return (left <= columns) & (columns < right) & (top <= rows) & (rows < bottom)


def bucket_size(size: Size, shortest: int, longest: int, step: int) -> Size:
    """Return `size`, scaled only as far as the limits demand, with each side rounded to `step`."""
    scale = min(max(1, shortest / min(size)), longest / max(size))
    width, height = (min(longest, max(shortest, step * round(s * scale / step))) for s in size)
    return width, height


def assign_buckets(data: Captioned, config: DataSection, factor: int, stride: int) -> list[Bucket]:
    """Return a split's buckets. `factor` is the codec's; the UNet takes multiples of `stride`."""
    longest, shortest = config.image_size or factor, config.min_side
    sides = {"image_size": longest}
    if shortest:
        sides |= {"min_side": shortest, "bucket_step": config.bucket_step}
    for key, side in sides.items():
        if side % factor:
            raise DiscretaError(f"data.{key} is {side}, and must be a multiple of {factor}")
    square = longest, longest
    if config.crop and not shortest:
        return [Bucket(square, np.arange(len(data)), None)]
    sizes = list(scan(data.images.size, data.rows, "measuring images"))
    if shortest:
        frames = {s: bucket_size(s, shortest, longest, config.bucket_step) for s in set(sizes)}
    else:
        shapes = {size: _fitted(size, square, factor) for size in set(sizes)}
        shared = _shared_frames(Counter(shapes[size] for size in sizes))
        frames = {s: _rounded_up(shared[shapes[s]], factor * stride, longest) for s in shapes}
    members: dict[Size, list[int]] = {}
    for index, size in enumerate(sizes):
        members.setdefault(frames[size], []).append(index)
    return [
        Bucket(
            frame,
            np.array(indices),
            None if config.crop else _boxes([sizes[i] for i in indices], frame, factor),
        )
        for frame, indices in sorted(members.items())
    ]


def _fitted(size: Size, frame: Size, factor: int) -> Size:
    """Return the largest size of this shape inside `frame`, to the nearest latent position."""
    scale = min(frame[0] / size[0], frame[1] / size[1])
    width, height = (factor * max(1, round(side * scale / factor)) for side in size)
    return width, height


def _rounded_up(size: Size, step: int, longest: int) -> Size:
    width, height = (min(longest, side + -side % step) for side in size)
    return width, height


def _shared_frames(counts: Counter[Size]) -> dict[Size, Size]:
    """Return a frame for each shape. From the narrowest on, shapes gather until they are enough."""
    enough = min(_ENOUGH_IMAGES, _ENOUGH_SHARE * counts.total())
    wide = sorted(shape for shape in counts if shape[0] > shape[1])
    tall = sorted(shape for shape in counts if shape[0] < shape[1])
    rest = [shape for shape in counts if shape[0] == shape[1]]
    groups = [rest]
    for shapes in (wide, tall):
        group: list[Size] = []
        for shape in shapes:
            group.append(shape)
            if sum(counts[member] for member in group) >= enough:
                groups.append(group)
                group = []
        rest += group
    return {
        shape: (max(width for width, _ in group), max(height for _, height in group))
        for group in groups
        for shape in group
    }


def _boxes(sizes: list[Size], frame: Size, factor: int) -> np.ndarray:
    """Images lie in turn at the start, the end and the middle, so that every position is taught."""
    fitted = {size: _fitted(size, frame, factor) for size in set(sizes)}
    extents = np.array([fitted[size] for size in sizes])
    halves = np.resize([0, 2, 1], len(sizes))[:, None]
    corners = (frame - extents) // factor * halves // 2 * factor
    return np.hstack([corners, corners + extents]).astype(np.int16)
