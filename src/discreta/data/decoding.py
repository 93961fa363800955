"""From a file or an array to the upright RGB picture that a viewer shows."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from discreta.data.depth import PixelRange, to_bytes, usual_range, warn_if_misfit
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike

MAX_PIXELS = 120_000_000  # above a phone's 108-megapixel mode
BACKGROUND = "white"  # what shows through transparency

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Held(NamedTuple):
    """The content of an image file that is in memory, and its name in messages."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


Encoded = PathLike | Held


def read_image(source: Encoded, pixel_range: PixelRange | None = None) -> Image.Image:
    """Return the picture. `pixel_range` is black and white in one of more than 8 bits."""
    with _opened(source) as file:
        return _as_shown(_decoded(file, every_bit=pixel_range is not None), pixel_range)


def deep_values(source: Encoded) -> np.ndarray | None:
    """Return the values of an image of more than 8 bits. Another is not decoded."""
    with _opened(source) as file:
        header = _identified(file)
        if header and not _is_deep_grey(header) and not _is_deep_colour(header):
            return None
        values = _decoded(file, every_bit=True)
        return values if isinstance(values, np.ndarray) else None


def upright_size(source: Encoded) -> tuple[int, int]:
    """Return the (width, height) that `read_image` gives, mostly from the header alone."""
    with _opened(source) as file:
        header = _identified(file)
        if header and header.format == "JPEG":  # elsewhere the orientation may follow the pixels
            return (header.height, header.width) if _orientation(header) > 4 else header.size
        picture = _decoded(file)
        return picture.size if isinstance(picture, Image.Image) else picture.shape[1::-1]


def check_image(source: Encoded) -> None:
    """Raise for an empty, truncated or oversized file, without decoding one that ends well."""
    with _opened(source) as file:
        header = _identified(file)
        ending = _ENDINGS.get(str(header and header.format))
        file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
        if ending is None or not file.read().endswith(ending):
            _decoded(file)


def to_image(source: Any, pixel_range: PixelRange | None = None) -> Image.Image:
    """Return a path, a file's bytes, an open file, a PIL image, an array or a tensor in RGB.

    An array is [H, W], [H, W, C] or [C, H, W]. Without a `pixel_range`, it holds integers, or
    floats from 0 to 1.
    """
    if hasattr(source, "read"):
        source = Held(str(getattr(source, "name", "an open file")), source.read())
    elif isinstance(source, bytes | bytearray | memoryview):
        source = Held("the given bytes", bytes(source))
    if isinstance(source, str | os.PathLike | Held):
        with _opened(source) as file:
            picture = _decoded(file, every_bit=True)
            if isinstance(picture, np.ndarray):
                warn_if_misfit(str(source), picture, pixel_range)
                picture = picture if pixel_range else _decoded(file)  # as `read_image` gives it
            return _as_shown(picture, pixel_range)
    is_picture = isinstance(source, Image.Image)
    picture = _upright(source) if is_picture else _from_array(source, pixel_range)
    if isinstance(picture, np.ndarray):
        warn_if_misfit("an image", picture, pixel_range)
    return _as_shown(picture, pixel_range)


def _from_array(source: Any, pixel_range: PixelRange | None) -> Image.Image | np.ndarray:
    if hasattr(source, "detach"):  # a tensor; reading data does without importing torch
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channels not in (1, 3, 4) or array.dtype.kind not in "buif":
        raise DiscretaError(f"an array of shape {np.shape(source)} is not an image")
    array = array.reshape(array.shape[:2]) if channels == 1 else array
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if pixel_range and array.dtype != bool:
        return array
    top = 1 if array.dtype.kind in "bf" else 65535 if array.dtype == np.uint16 else 255
    if not (array.min() >= -1e-3 and array.max() <= top + 1e-3):
        raise DiscretaError(
            f"an image array of {array.dtype} must lie between 0 and {top}, and this one "
            f"spans {array.min():g} to {array.max():g}; pass it without normalisation"
        )
    return Image.fromarray(to_bytes(array, (0, top)))


@contextmanager
def _opened(source: Encoded) -> Iterator[IO[bytes]]:
    """Yield the open file, and give its name to whatever goes wrong while it is read."""
    try:
        with (
            io.BytesIO(source.content)
            if isinstance(source, Held)
            else Path(source).open("rb") as file
        ):
            yield file if file.seekable() else io.BytesIO(file.read())  # a pipe
    except Image.DecompressionBombError:
        raise DiscretaError(
            f"{source}: more than the limit of {MAX_PIXELS:,} pixels; scale it down"
        ) from None
    except Image.UnidentifiedImageError as error:
        raise DiscretaError(f"{source}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own kinds of error for a damaged file
        cause = getattr(error, "strerror", None) or first_line(error)
        raise DiscretaError(f"{source}: cannot read the image: {cause}") from None


def _identified(file: IO[bytes]) -> Image.Image | None:
    """Read the header. Return None for a TIFF whose kind of samples Pillow lacks.

    `Image.open` would warn of sizes that we accept, and would need HEIF registered. Either
    cure would change Pillow for the whole process.
    """
    Image.init()
    file.seek(0)
    start = file.read(16)
    known = (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN)
    openers = [opener for opener, accepts in known if accepts and accepts(start) is True]
    if start[4:8] == b"ftyp":
        from pi_heif import HeifImageFile

        openers.append(HeifImageFile)
    for opener in openers:
        with suppress(SyntaxError):
            file.seek(0)
            image = opener(file, "")
            _refuse_too_many(image.width * image.height)
            return image
    if start.startswith(_TIFF_STARTS):
        return None
    raise Image.UnidentifiedImageError("not an image, or a damaged one" if start else "empty file")


def _refuse_too_many(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


def _decoded(file: IO[bytes], every_bit: bool = False) -> Image.Image | np.ndarray:
    """Return the upright picture, or the values of one that has more than 8 bits.

    Of 16-bit colour, Pillow keeps the upper 8 bits. That serves unless `every_bit` is asked for.
    """
    image = _identified(file)
    if image is None:
        return _tiff_values(file)
    if every_bit and _is_deep_colour(image):
        with suppress(ValueError):  # a compression that tifffile leaves to another package
            return _tiff_values(file)
        return np.asarray(_upright(image), np.uint16) * 257
    return _upright(image)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _is_deep_colour(image: Image.Image) -> bool:
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())
    return image.mode in ("RGB", "RGBA") and 16 in bits


def _tiff_values(file: IO[bytes]) -> np.ndarray:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="the file") as tiff:
        page = tiff.pages.first
        _refuse_too_many(page.size // min(4, page.samplesperpixel))
        if page.axes not in ("YX", "YXS", "SYX") or page.samplesperpixel not in (1, 3, 4):
            raise ValueError(f"its shape {page.shape} is not that of a grey or colour picture")
        values, turn = page.asarray(), _TURNS.get(page.tags.valueof(ExifTags.Base.Orientation))
    values = np.moveaxis(values, 0, 2) if page.axes == "SYX" else values
    if turn is None:
        return values
    planes = (Image.fromarray(p) for p in np.moveaxis(np.atleast_3d(values), 2, 0).astype("f4"))
    turned = np.dstack([np.asarray(plane.transpose(turn)) for plane in planes]).astype(values.dtype)
    return turned if values.ndim == 3 else turned[..., 0]


def _upright(image: Image.Image) -> Image.Image | np.ndarray:
    image.load()
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    return np.asarray(image) if _is_deep_grey(image) else image


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if there is none or it cannot be read."""
    with suppress(Exception):  # a malformed block raises errors of many kinds
        if (found := image.getexif().get(ExifTags.Base.Orientation, 0)) in range(1, 9):
            return int(found)
    # Pillow gives up at the first broken entry, and the orientation may follow it.
    block = image.info.get("exif", b"").removeprefix(b"Exif\0\0")
    order = "<" if block.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(f"{order}I", block, 4)
        for entry in range(*struct.unpack_from(f"{order}H", block, start)):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", block, start + 2 + 12 * entry)
            if tag == ExifTags.Base.Orientation and value in _TURNS:
                return value
    return 1


def _as_shown(picture: Image.Image | np.ndarray, pixel_range: PixelRange | None) -> Image.Image:
    if isinstance(picture, np.ndarray):
        pixels = to_bytes(picture, pixel_range or usual_range(picture))
        if pixels.ndim == 3 and pixels.shape[2] == 4:  # opacity is no measurement
            pixels[..., 3] = to_bytes(picture[..., 3], usual_range(picture[..., 3]))
        picture = Image.fromarray(pixels)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(
            Image.new("RGBA", picture.size, BACKGROUND), picture.convert("RGBA")
        )
    shown = picture.convert("RGB")
    shown.info = {}  # with its EXIF block, it would be turned a second time
    return shown
