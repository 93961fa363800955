"""From a file or an array to the upright RGB picture that a viewer shows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike

MAX_PIXELS = 120_000_000  # above a phone's 108-megapixel mode
BACKGROUND = "white"  # what shows through transparency

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


def _identified(file: IO[bytes]) -> Image.Image:
    """Open a file as `Image.open` does, without its warning about sizes that we accept.

    Only a filter or a setting for the whole process could silence that.
    """
    Image.init()
    start = file.read(16)
    file.seek(0)
    for opener, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        if accepts and accepts(start) is True:
            with suppress(SyntaxError):
                return opener(file, "")
    raise Image.UnidentifiedImageError


@contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    too_large = f"{path}: more than the limit of {MAX_PIXELS:,} pixels; scale it down"
    try:
        with Path(path).open("rb") as file, _identified(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DiscretaError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise DiscretaError(too_large) from None
    except Image.UnidentifiedImageError:
        cause = "not an image, or a damaged one" if Path(path).stat().st_size else "empty file"
        raise DiscretaError(f"{path}: {cause}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise DiscretaError(f"{path}: cannot read the image: {cause}") from None


def read_image(path: PathLike) -> Image.Image:
    with _opened(path) as image:
        image.load()
        return _as_shown(image)


def upright_size(path: PathLike) -> tuple[int, int]:
    """Return the (width, height) that `read_image` gives, mostly from the header alone."""
    with _opened(path) as image:
        if image.format != "JPEG":  # elsewhere the orientation may follow the pixels
            return ImageOps.exif_transpose(image).size
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def check_image(path: PathLike) -> None:
    """Raise for an empty, truncated or oversized file, without decoding one that ends well."""
    with _opened(path) as image, Path(path).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
        ending = _ENDINGS.get(str(image.format))
        if ending is None or not file.read().endswith(ending):
            image.load()


def to_image(source: Any) -> Image.Image:
    """Return a path, a PIL image, or an array or tensor as an RGB image.

    An array is [H, W], [H, W, C] or [C, H, W], of integers or of floats from 0 to 1.
    """
    if isinstance(source, str | os.PathLike):
        return read_image(source)
    if isinstance(source, Image.Image):
        return _as_shown(source)
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channels not in (1, 3, 4) or array.dtype.kind not in "buif":
        raise DiscretaError(f"an array of shape {np.shape(source)} is not an image")
    top = 1 if array.dtype.kind in "bf" else 65535 if array.dtype == np.uint16 else 255
    if array.dtype != np.uint8:
        if not (array.min() >= -1e-3 and array.max() <= top + 1e-3):
            raise DiscretaError(
                f"an image array of {array.dtype} must lie between 0 and {top}, and this one "
                f"spans {array.min():g} to {array.max():g}; pass it without normalisation"
            )
        array = np.rint(array.astype(np.float32) * (255 / top)).astype(np.uint8)
    return _as_shown(Image.fromarray(array.reshape(array.shape[:2]) if channels == 1 else array))


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray(np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA")
        )
    return image.convert("RGB")
