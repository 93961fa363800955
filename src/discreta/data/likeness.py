"""Whether two pictures are one image: first by their sketches, and then pixel by pixel.

Every tolerance grows with contrast. Resizing and compression disturb edges, and spare flat areas.
"""

from enum import Enum

import numpy as np
from PIL import Image

Size = tuple[int, int]

_LUMA_SIDE = 16
_CHROMA_SIDE = 4
_CELLS = _LUMA_SIDE**2 + 2 * _CHROMA_SIDE**2
SKETCH_BYTES = _CELLS + 4
SKETCHED_FROM = 256
"""A JPEG that is decoded at a fraction of its size grows by up to a pixel, which must not show."""
COMPARED_FROM = 1024
_COMPARED_SIDE = 256
_AROUND = np.arange(-5, 6)[:, None]  # the offsets within which contrast is local
_PATCHES_AT_ONCE = 128

_SMALLEST_SIDE = 16  # below it, two digits differ no more than a JPEG does from its source

_SKETCH_TOLERANCE = 0.2  # of a sketch's contrast
_SAME_SIZE_TOLERANCE = 3.5  # grey levels; compression alone hardly changes a sketch
_FLAT_TOLERANCE = 10  # grey levels, of 255
_EDGE_TOLERANCE = 0.04  # of the local contrast
_RESIZED_EDGE_TOLERANCE = 0.1
_COLOUR_EDGE_TOLERANCE = 0.3
_RESAVED_TOLERANCES = (6, 14, 14)  # a JPEG saved again at its own quality changes in a few blocks
# Pillow's conversion rounds, and so gives neighbouring colours one value. This one is exact.
_YCBCR = np.array([[77, 150, 29], [-43, -85, 128], [128, -107, -21]], np.float32) / 256


def sketch(picture: Image.Image) -> np.ndarray:
    """Return the brightness at 16 x 16 pixels, the colour at 4 x 4, and the size, as bytes."""
    small = picture.resize((_LUMA_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=8)
    small = small.convert("YCbCr")
    chroma = np.asarray(small.reduce(_LUMA_SIDE // _CHROMA_SIDE))[..., 1:].transpose(2, 0, 1)
    size = np.array(picture.size).astype("<u2").view(np.uint8)
    return np.concatenate([np.asarray(small)[..., 0].ravel(), chroma.ravel(), size])


_MIRROR = np.concatenate(
    [
        np.arange(_LUMA_SIDE**2).reshape(-1, _LUMA_SIDE)[:, ::-1].ravel(),
        np.arange(_LUMA_SIDE**2, _CELLS).reshape(-1, _CHROMA_SIDE)[:, ::-1].ravel(),
    ]
)
_LEFT = np.flatnonzero(np.arange(_CELLS) < _MIRROR)


def folded(sketches: np.ndarray) -> np.ndarray:
    """Return the cells of the sketches [N, 288] in a form that mirroring does not change."""
    left = sketches[:, _LEFT]
    right = sketches[:, _MIRROR[_LEFT]]
    return np.concatenate([np.minimum(left, right), np.maximum(left, right)], axis=1)


def sketches_agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return which pairs of sketches may be of one image, [2, N]: as they are, and mirrored."""
    a = first[:, :_CELLS].astype(np.float32)
    b = np.array([second[:, :_CELLS], second[:, _MIRROR]], np.float32)
    contrast = np.minimum(*(x[:, : _LUMA_SIDE**2].var(axis=1) for x in (a, b[0])))
    error = np.square(a - b).mean(axis=2)
    is_resized = (first[:, _CELLS:] != second[:, _CELLS:]).any(axis=1)
    rounding = np.minimum(1, contrast / 4)  # which is most of the error in a clear sky
    is_near = error <= _SKETCH_TOLERANCE**2 * contrast + rounding
    return is_near & (is_resized | (error <= _SAME_SIZE_TOLERANCE**2))


class Picture:
    """An image, ready to be compared with others."""

    def __init__(self, image: Image.Image) -> None:
        self.size = image.size
        self._image = image
        self._planes: dict[tuple[Size, Image.Resampling], np.ndarray] = {}

    def planes(self, size: Size, resampling: Image.Resampling) -> np.ndarray:
        """Return the brightness and the two planes of colour, as float32 [3, H, W]."""
        if (size, resampling) not in self._planes:
            pixels = np.asarray(self._image.resize(size, resampling, reducing_gap=4), np.float32)
            planes = (_YCBCR @ pixels.reshape(-1, 3).T).reshape(3, *pixels.shape[:2])
            self._planes = {(size, resampling): planes}
        return self._planes[size, resampling]


class Match(Enum):
    NONE = 0
    NEAR = 1
    EXACT = 2


def compare(first: Picture, second: Picture, mirrored: bool) -> Match:
    """Return whether resizing and compression explain all that differs between two pictures."""
    width, height = map(min, first.size, second.size, (_COMPARED_SIDE,) * 2)
    is_resized = first.size != second.size
    filters = [Image.Resampling.BICUBIC]
    if is_resized and (width, height) in (first.size, second.size):
        filters.append(Image.Resampling.NEAREST)  # its jagged edges are like no other filter's
    for resampling in filters:
        a = first.planes((width, height), resampling)
        b = second.planes((width, height), resampling)[:, :, :: -1 if mirrored else 1]
        if np.array_equal(a, b):
            return Match.EXACT
        if _is_near(a, b, is_resized):
            return Match.NEAR
    return Match.NONE


def _is_near(a: np.ndarray, b: np.ndarray, is_resized: bool) -> bool:
    if not (np.ptp(a[0]) and np.ptp(b[0])):  # a flat image has nothing but its very colour
        return False
    flat = min(_FLAT_TOLERANCE, 3 + a[0].std() / 4)
    edge = _RESIZED_EDGE_TOLERANCE if is_resized else _EDGE_TOLERANCE
    if _stands_out(a[0], b[0], 3, flat, edge):
        return False
    if not is_resized and (
        max(a.shape[1:]) < _SMALLEST_SIDE or _is_edited(a, b) or _has_other_noise(a[0], b[0])
    ):
        return False
    return not any(
        _stands_out(a[i], b[i], 5, _FLAT_TOLERANCE, _COLOUR_EDGE_TOLERANCE) for i in (1, 2)
    )


def _blurred(plane: np.ndarray, side: int) -> np.ndarray:
    from scipy.ndimage import uniform_filter  # only data with alike images needs it

    return uniform_filter(plane, side)


def _stands_out(a: np.ndarray, b: np.ndarray, side: int, flat: float, edge: float) -> bool:
    """Return whether some patch differs by more than the contrast that both have around it."""
    difference = a - b
    if np.abs(difference).max() < flat:
        return False
    excess = np.abs(_blurred(difference, side)).ravel() - flat
    places = np.flatnonzero(excess > 0)
    places = places[np.argsort(-excess[places])]  # the worst patch mostly settles it
    for start in range(0, len(places), _PATCHES_AT_ONCE):
        some = places[start : start + _PATCHES_AT_ONCE]
        if (excess[some] > edge * _contrast(a, b, some)).any():
            return True
    return False


def _contrast(a: np.ndarray, b: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the range of values around these pixels, in whichever plane has less."""
    height, width = a.shape
    rows = (places // width + _AROUND).clip(0, height - 1)
    columns = (places % width + _AROUND).clip(0, width - 1)
    windows = (rows[:, None] * width + columns).reshape(-1, len(places))
    return np.minimum(*(np.ptp(plane.ravel()[windows], axis=0) for plane in (a, b)))


def _is_edited(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether most detail is the very same, and the rest is not. A codec touches it all."""
    has_detail = np.diff(a[0], axis=1, append=a[0, :, -1:]) != 0
    if np.sum(has_detail & (a[0] == b[0])) < 0.8 * has_detail.sum():
        return False
    changes = [np.abs(_blurred(plane, 3)).max() for plane in a - b]
    return bool(np.greater(changes, _RESAVED_TOLERANCES).any())


def _has_other_noise(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether the finest grain is mostly unrelated, as in two shots of one scene."""
    a, b = (plane - _blurred(plane, 3) for plane in (a, b))
    energy = np.minimum(_blurred(a * a, 8), _blurred(b * b, 8))
    is_grainy = energy > 0.5
    is_unrelated = is_grainy & (_blurred(a * b, 8) < 0.4 * energy)
    return bool(is_unrelated.sum() > max(0.5 * is_grainy.sum(), 0.25 * a.size))
