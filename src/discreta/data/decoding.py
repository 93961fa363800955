"""From a file or an array to the upright RGB picture that a viewer shows."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from discreta.data import tiff
from discreta.data.depth import PixelRange, to_bytes, usual_range, warn_if_misfit
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike

MAX_PIXELS = 120_000_000  # above a phone's 108-megapixel mode
BACKGROUND = "white"  # what shows through transparency

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_WITHOUT_CODECS = ("raw", "packbits", "tiff_deflate", "tiff_adobe_deflate", "lzma")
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


class Decoding(NamedTuple):
    """The keys `data.page` and `data.legacy_pixels`."""

    page: int | None = None
    is_legacy: bool = False


DEFAULT_DECODING = Decoding()


class _Header(NamedTuple):
    image: Image.Image | None
    """None for a TIFF whose kind of samples Pillow lacks."""
    directory: int = 0
    """Where the chosen page is among all the images in a TIFF."""


def read_image(
    source: Encoded,
    pixel_range: PixelRange | None = None,
    decoding: Decoding = DEFAULT_DECODING,
    at_least: int | None = None,
) -> Image.Image:
    """Return the picture. `pixel_range` is black and white in one of more than 8 bits.

    With `at_least`, a JPEG is decoded faster at a smaller size, with no side below that.
    """
    with _opened(source) as file:
        header = _identified(file, decoding)
        if at_least and header.image:
            header.image.draft(None, (at_least, at_least))
        if pixel_range is None and decoding.is_legacy:
            return _as_shown(_decoded(file, header), None)
        return _as_shown(_with_every_bit(file, header, decoding), pixel_range)


def deep_values(source: Encoded, decoding: Decoding = DEFAULT_DECODING) -> np.ndarray | None:
    """Return the values of an image of more than 8 bits. Another is not decoded."""
    with _opened(source) as file:
        header = _identified(file, decoding)
        if header.image and not _is_deep_grey(header.image) and not _is_deep_colour(header.image):
            return None
        values = _with_every_bit(file, header, decoding)
        return values if isinstance(values, np.ndarray) else None


def upright_size(source: Encoded, decoding: Decoding = DEFAULT_DECODING) -> tuple[int, int]:
    """Return the (width, height) that `read_image` gives, mostly from the header alone."""
    with _opened(source) as file:
        header = _identified(file, decoding)
        image = header.image
        if image and image.format == "JPEG":  # elsewhere the orientation may follow the pixels
            return (image.height, image.width) if _orientation(image) > 4 else image.size
        picture = _decoded(file, header)
        return picture.size if isinstance(picture, Image.Image) else picture.shape[1::-1]


def check_header(source: Encoded, decoding: Decoding = DEFAULT_DECODING) -> None:
    with _opened(source) as file:
        _identified(file, decoding)


def to_image(
    source: Any, pixel_range: PixelRange | None = None, decoding: Decoding = DEFAULT_DECODING
) -> Image.Image:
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
            picture = _with_every_bit(file, _identified(file, decoding), decoding)
            if isinstance(picture, np.ndarray):
                warn_if_misfit(str(source), picture, pixel_range)
                if pixel_range is None and decoding.is_legacy:  # as `read_image` gives it
                    picture = _decoded(file, _identified(file, decoding))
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
    except tiff.PageError as error:
        raise tiff.PageError(f"{source}: {error}") from None
    except MemoryError:
        raise DiscretaError(
            f"{source}: not enough memory to decode it; scale it down, or free some memory"
        ) from None
    except Exception as error:  # each decoder has its own kinds of error for a damaged file
        cause = getattr(error, "strerror", None) or first_line(error)
        raise DiscretaError(f"{source}: cannot read the image: {cause}") from None


def _identified(file: IO[bytes], decoding: Decoding) -> _Header:
    """Read the header, and in a TIFF that of the chosen page."""
    image = _in_pillow(file)
    is_stack = image is None or (image.format == "TIFF" and getattr(image, "is_animated", False))
    directory = 0
    if is_stack and not (decoding.is_legacy and decoding.page is None):
        directory = tiff.directory_of(file, decoding.page)
    if image and directory:
        try:
            image.seek(directory)
        except SyntaxError:
            image = None
    if image:
        _refuse_too_many(image.width * image.height)
    return _Header(image, directory)


def _in_pillow(file: IO[bytes]) -> Image.Image | None:
    """Open the file. Return None for a TIFF whose kind of samples Pillow lacks.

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
            return opener(file, "")
    if start.startswith(tiff.STARTS):
        return None
    raise Image.UnidentifiedImageError("not an image, or a damaged one" if start else "empty file")


def _refuse_too_many(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


def _decoded(file: IO[bytes], header: _Header) -> Image.Image | np.ndarray:
    """Return the upright picture, or the values of one that has more than 8 bits.

    Of 16-bit colour, Pillow keeps only the upper 8 bits.
    """
    return _upright(header.image) if header.image else _tiff_values(file, header.directory)


def _with_every_bit(
    file: IO[bytes], header: _Header, decoding: Decoding
) -> Image.Image | np.ndarray:
    image = header.image
    if image is None or not _is_deep_colour(image):
        return _decoded(file, header)
    if image.format == "PNG":
        return _upright(image) if decoding.is_legacy else _png_values(file, image)
    if decoding.is_legacy and image.info["compression"] not in _WITHOUT_CODECS:
        return np.asarray(_upright(image), np.uint16) * 257
    return _tiff_values(file, header.directory)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _is_deep_colour(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA", "LA"):
        return False
    if image.format == "PNG":
        return ";16" in image.tile[0].args
    return 16 in getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())


def _png_values(file: IO[bytes], image: Image.Image) -> np.ndarray:
    import imagecodecs

    orientation = _orientation(image)
    file.seek(0)
    return _upright_values(imagecodecs.png_decode(file.read()), orientation)


def _tiff_values(file: IO[bytes], directory: int) -> np.ndarray:
    with tiff.opened(file) as stack:
        page = stack.pages[directory].aspage()
        _refuse_too_many(page.size // min(4, page.samplesperpixel))
        if page.axes not in ("YX", "YXS", "SYX") or page.samplesperpixel not in (1, 3, 4):
            raise ValueError(f"its shape {page.shape} is not that of a grey or colour picture")
        values = page.asarray()
        orientation = page.tags.valueof(ExifTags.Base.Orientation)
    return _upright_values(np.moveaxis(values, 0, 2) if page.axes == "SYX" else values, orientation)


def _upright_values(values: np.ndarray, orientation: int) -> np.ndarray:
    if values.ndim == 3 and values.shape[2] == 2:  # grey and opacity
        values = values[..., [0, 0, 0, 1]]
    if (turn := _TURNS.get(orientation)) is None:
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
