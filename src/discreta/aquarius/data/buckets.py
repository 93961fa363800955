"""Aspect buckets: the size at which each image trains."""

import numpy as np

from discreta.aquarius.config import DataSection
from discreta.data.captioned import Captioned
from discreta.data.images import scan
from discreta.errors import DiscretaError

Size = tuple[int, int]  # width, height


def bucket_size(size: Size, shortest: int, longest: int, step: int) -> Size:
    """Return `size`, scaled only as far as the limits demand, with each side rounded to `step`."""
    scale = min(max(1, shortest / min(size)), longest / max(size))
    width, height = (min(longest, max(shortest, step * round(s * scale / step))) for s in size)
    return width, height


def assign_buckets(data: Captioned, config: DataSection, factor: int) -> dict[Size, np.ndarray]:
    """Return the indices into `data` that train at each size. `factor` is the codec's."""
    longest, shortest = config.image_size or factor, config.min_side
    sides = {"image_size": longest}
    if shortest:
        sides |= {"min_side": shortest, "bucket_step": config.bucket_step}
    for key, side in sides.items():
        if side % factor:
            raise DiscretaError(f"data.{key} is {side}, and must be a multiple of {factor}")
    if not shortest:
        return {(longest, longest): np.arange(len(data))}
    members: dict[Size, list[int]] = {}
    for index, size in enumerate(scan(data.images.size, data.rows, "measuring images")):
        members.setdefault(bucket_size(size, shortest, longest, config.bucket_step), []).append(
            index
        )
    return {size: np.array(members[size]) for size in sorted(members)}
