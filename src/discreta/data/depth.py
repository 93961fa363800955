"""Images of more than 8 bits: which of their values are black and white."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from discreta.console import warn

PixelRange = tuple[float, float]
_FAINT = 1 / 15  # of the range; 12 bits fill a sixteenth of 16


def usual_range(values: np.ndarray) -> PixelRange:
    """Return the range of an image whose data set has none of its own."""
    if values.dtype.kind != "f":
        return 0, 65535
    top = float(np.nan_to_num(values).max())
    return 0, 1 if top <= 1 else max(255, top)


def to_bytes(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    black, white = pixel_range
    exact = float if black else "f4"  # a large offset would cost float32 its digits
    scaled = (np.asarray(values, exact) - black) * (255 / (white - black))
    return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)


def describe(pixel_range: PixelRange) -> str:
    return f"{pixel_range[0]:g} to {pixel_range[1]:g}"


class Extent(NamedTuple):
    """The values of one image: all of them, and the bulk that leaves out 1% at each end."""

    least: float
    low: float
    high: float
    most: float
    usual_white: float
    is_whole: bool

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        values = values[..., :3] if values.ndim == 3 else values
        finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        low, high = np.percentile(finite[:: 1 + len(finite) // 10_000].astype(float), [1, 99])
        least, most, white = float(finite.min()), float(finite.max()), usual_range(values)[1]
        return cls(least, float(low), float(high), most, white, values.dtype.kind != "f")


def fitting_range(extents: Sequence[Extent]) -> PixelRange | None:
    """Return one range that holds all these images, or None if their usual range suits them.

    A few hot pixels are clipped, where they would leave the other images nearly black.
    """
    whole = _range_around(extents)
    if not misfit(extents, whole):
        return whole
    least = np.quantile([extent.least for extent in extents], 0.2, method="higher")
    most = np.quantile([extent.most for extent in extents], 0.8, method="lower")
    typical = [extent for extent in extents if extent.least >= least and extent.most <= most]
    narrow = _range_around(typical or extents)
    return whole if misfit(extents, narrow) else narrow


def _range_around(extents: Sequence[Extent]) -> PixelRange | None:
    least, most = min(e.least for e in extents), max(e.most for e in extents)
    white, *others = {e.usual_white for e in extents}
    fills_it = white / 4 < most <= white and not 0 < most - least < white * _FAINT
    if (least >= 0 and fills_it and not others) or least == most == 0:
        return None
    if least < 0 or most / 2 < least < most:
        return least, max(most, least + (least == most))
    # Whole bits leave room for a later image that is brighter than any of these.
    return 0, 2 ** int(most).bit_length() - 1 if all(e.is_whole for e in extents) else most


def misfit(extents: Sequence[Extent], pixel_range: PixelRange | None) -> str | None:
    """Say how the range spoils these images, if it does."""
    clipped = 0
    for extent in extents:
        black, white = pixel_range or (0, extent.usual_white)
        margin = (white - black) / 255
        clipped += extent.low < black - margin or extent.high > white + margin
    # A few odd images must not hide that the rest are faint.
    low = float(np.quantile([extent.low for extent in extents], 0.2, method="lower"))
    high = float(np.quantile([extent.high for extent in extents], 0.8, method="higher"))
    found = f"in the range {describe((black, white))}, for most values span {describe((low, high))}"
    if clipped:
        return f"clipped {found}"
    if min(high - black, white - low) < (white - black) * _FAINT:
        return f"nearly {'black' if high - black < white - low else 'white'} {found}"
    return None


def warn_if_misfit(name: str, values: np.ndarray, pixel_range: PixelRange | None) -> None:
    if problem := misfit([Extent.of(values)], pixel_range):
        warn(f"{name} is {problem}; data.pixel_range sets the range when a model is trained")
