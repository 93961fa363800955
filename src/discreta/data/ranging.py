"""One pixel range for a whole data set: finding it, and checking that it suits the images."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Literal

from discreta.console import note, warn
from discreta.data.carving import S, Split
from discreta.data.decoding import deep_values
from discreta.data.depth import Extent, PixelRange, describe, fitting_range, misfit
from discreta.data.images import FileImages, scan
from discreta.errors import DiscretaError

Setting = PixelRange | Literal["auto"] | None
"""A range, the wish to find one, or None for each image's usual range."""

_EIGHT_BITS = (".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".heic")
_ENOUGH_TO_CHECK = 256


def extents(splits: Iterable[Split], most: int | None = None) -> list[Extent]:
    """Measure the images of more than 8 bits among all of each split, or among `most` of it."""
    found: list[Extent] = []
    for split in splits:
        if isinstance(split.images, FileImages):
            rows = split.rows[:: -(-len(split) // most) or 1] if most else split.rows
            found += filter(None, scan(partial(_extent, split.images), rows, "measuring images"))
    return found


def _extent(images: FileImages, row: int) -> Extent | None:
    if images.path(row).lower().endswith(_EIGHT_BITS):
        return None
    try:
        values = deep_values(images.encoded(row), images.decoding)
    except DiscretaError:  # the check for damaged images names it
        return None
    return None if values is None else Extent.of(values)


def in_range(splits: Mapping[str, S], setting: Setting) -> dict[str, S]:
    """Return the splits with images that load in that range; warn if it spoils them."""
    found = extents(splits.values(), None if setting == "auto" else _ENOUGH_TO_CHECK)
    pixel_range = (fitting_range(found) if found else None) if setting == "auto" else setting
    if found:
        usual = 0, max(extent.usual_white for extent in found)
        note(f"images of more than 8 bits: black to white is {describe(pixel_range or usual)}")
        if problem := misfit(found, pixel_range):
            warn(f"images are {problem}; to train with another, set data.pixel_range=[LOW,HIGH]")
    return {name: _with_range(split, pixel_range) for name, split in splits.items()}


def _with_range(split: S, pixel_range: PixelRange | None) -> S:
    if pixel_range is None:
        return split
    images = copy(split.images)
    images.pixel_range = float(pixel_range[0]), float(pixel_range[1])
    return replace(split, images=images)
