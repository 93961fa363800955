"""Whether two pictures are one image: first by their sketches, and then pixel by pixel.

Every tolerance grows with contrast. Resizing and compression disturb edges, and spare flat areas.
"""

from enum import Enum

import numpy as np
from PIL import Image

_LUMA_SIDE = 16
_CHROMA_SIDE = 4
SKETCH_BYTES = _LUMA_SIDE**2 + 2 * _CHROMA_SIDE**2
SKETCHED_FROM = 256
"""A JPEG that is decoded at a fraction of its size grows by up to a pixel, which must not show."""
COMPARED_FROM = 1024
_COMPARED_SIDE = 256

_SKETCH_TOLERANCE = 0.15  # of a sketch's contrast
_FLAT_TOLERANCE = 5  # grey levels, of 255
_EDGE_TOLERANCE = 0.06  # of the local contrast
_RESIZED_EDGE_TOLERANCE = 0.25
_COLOUR_TOLERANCE = 8
_COLOUR_EDGE_TOLERANCE = 0.3


def sketch(picture: Image.Image) -> np.ndarray:
    """Return the brightness at 16 x 16 pixels and the colour at 4 x 4, as uint8 [288]."""
    small = picture.resize((_LUMA_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=8)
    small = small.convert("YCbCr")
    chroma = np.asarray(small.reduce(_LUMA_SIDE // _CHROMA_SIDE))[..., 1:].transpose(2, 0, 1)
    return np.concatenate([np.asarray(small)[..., 0].ravel(), chroma.ravel()])


_MIRROR = np.concatenate(
    [
        np.arange(_LUMA_SIDE**2).reshape(-1, _LUMA_SIDE)[:, ::-1].ravel(),
        np.arange(_LUMA_SIDE**2, SKETCH_BYTES).reshape(-1, _CHROMA_SIDE)[:, ::-1].ravel(),
    ]
)
_LEFT = np.flatnonzero(np.arange(SKETCH_BYTES) < _MIRROR)


def folded(sketches: np.ndarray) -> np.ndarray:
    """Return the sketches [N, 288] in a form that mirroring does not change."""
    left = sketches[:, _LEFT]
    right = sketches[:, _MIRROR[_LEFT]]
    return np.concatenate([np.minimum(left, right), np.maximum(left, right)], axis=1)


def sketches_agree(first: np.ndarray, second: np.ndarray, mirrored: bool = False) -> np.ndarray:
    """Return which pairs of sketches [N, 288] are near enough to be of one image."""
    a = first.astype(np.float32)
    b = (second[:, _MIRROR] if mirrored else second).astype(np.float32)
    contrast = np.minimum(*(x[:, : _LUMA_SIDE**2].var(axis=1) for x in (a, b)))
    return np.square(a - b).mean(axis=1) <= _SKETCH_TOLERANCE**2 * contrast


class Picture:
    """An image, ready to be compared with others."""

    def __init__(self, image: Image.Image) -> None:
        self.size = image.size
        self._image = image
        self._planes: dict[tuple[int, int], np.ndarray] = {}

    def planes(self, size: tuple[int, int]) -> np.ndarray:
        """Return the brightness and the two planes of colour, as uint8 [3, H, W]."""
        if size not in self._planes:
            resized = self._image.resize(size, Image.Resampling.BICUBIC, reducing_gap=4)
            self._planes = {size: np.asarray(resized.convert("YCbCr")).transpose(2, 0, 1)}
        return self._planes[size]


class Match(Enum):
    NONE = 0
    NEAR = 1
    EXACT = 2


def compare(first: Picture, second: Picture, mirrored: bool) -> Match:
    """Return whether resizing and compression explain all that differs between two pictures."""
    width, height = (
        min(*sides, _COMPARED_SIDE) for sides in zip(first.size, second.size, strict=True)
    )
    a = first.planes((width, height))
    b = second.planes((width, height))[:, :, :: -1 if mirrored else 1]
    if np.array_equal(a, b):
        return Match.EXACT
    a, b = a.astype(np.float32), b.astype(np.float32)
    is_resized = first.size != second.size
    edge = _RESIZED_EDGE_TOLERANCE if is_resized else _EDGE_TOLERANCE
    differs = (
        (not is_resized and _is_edited(a[0], b[0]))
        or _stands_out(a[0], b[0], 3, _FLAT_TOLERANCE, edge)
        or (not is_resized and _has_other_noise(a[0], b[0]))
        or _stands_out(a[1], b[1], 5, _COLOUR_TOLERANCE, _COLOUR_EDGE_TOLERANCE)
        or _stands_out(a[2], b[2], 5, _COLOUR_TOLERANCE, _COLOUR_EDGE_TOLERANCE)
    )
    return Match.NONE if differs else Match.NEAR


def _blurred(plane: np.ndarray, side: int) -> np.ndarray:
    from scipy.ndimage import uniform_filter  # only data with alike images needs it

    return uniform_filter(plane, side)


def _stands_out(a: np.ndarray, b: np.ndarray, side: int, flat: float, edge: float) -> bool:
    """Return whether some patch differs by more than the contrast that both have around it."""
    from scipy.ndimage import morphological_gradient

    excess = np.abs(_blurred(a - b, side)) - flat
    if (most := excess.max()) <= 0 or most > edge * 255:
        return bool(most > 0)
    contrast = np.minimum(*(morphological_gradient(plane, 2 * side + 1) for plane in (a, b)))
    return bool((excess > edge * contrast).any())


def _is_edited(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether most detail is the very same, and the rest is not. A codec touches it all."""
    difference = np.abs(a - b)
    has_detail = np.diff(a, axis=1, append=a[:, -1:]) != 0
    is_kept = difference[has_detail] == 0
    return bool(is_kept.sum() >= 0.8 * len(is_kept) and difference.max() > _FLAT_TOLERANCE)


def _has_other_noise(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether the finest grain is mostly unrelated, as in two shots of one scene."""
    a, b = (plane - _blurred(plane, 3) for plane in (a, b))
    energy = np.minimum(_blurred(a * a, 8), _blurred(b * b, 8))
    is_grainy = energy > 0.5
    is_unrelated = is_grainy & (_blurred(a * b, 8) < 0.4 * energy)
    return bool(is_unrelated.sum() > max(0.5 * is_grainy.sum(), 0.25 * a.size))
