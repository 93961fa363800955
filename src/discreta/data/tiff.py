"""Choosing a page in a TIFF, whose directories may also hold thumbnails and transparency masks."""

from itertools import islice
from typing import IO, TYPE_CHECKING

from discreta.errors import DiscretaError

if TYPE_CHECKING:
    from tifffile import TiffFile

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SUFFIXES = (".tif", ".tiff")
_LOOK_AHEAD = 16  # directories past the wanted one, so that a long stack is not walked whole


class PageError(DiscretaError):
    """A stack of which no page is chosen, or which lacks the chosen one. It is not damaged."""


def opened(file: IO[bytes]) -> "TiffFile":
    import tifffile

    file.seek(0)
    return tifffile.TiffFile(file, name="the file")


def directory_of(file: IO[bytes], page: int | None) -> int:
    """Return the number of the directory that holds a page. A lone page is always the one."""
    with opened(file) as stack:
        found = enumerate(directory.aspage() for directory in stack.pages)
        full = ((number, d) for number, d in found if not d.is_reduced and not d.is_mask)
        sizes = {
            number: (directory.imagewidth, directory.imagelength)
            for number, directory in islice(full, (page or 0) + _LOOK_AHEAD)
        }
    if not sizes:
        return 0
    # Not every writer flags its thumbnails, or the levels of a pyramid.
    width, height = max(sizes.values())
    pages = [number for number, (w, h) in sizes.items() if 2 * w > width + 1 or 2 * h > height + 1]
    if len(pages) < 2:
        return next(iter(pages), 0)
    if page is None:
        raise PageError("a TIFF of several pages; choose one, as with data.page=0 for the first")
    if page >= len(pages):
        raise PageError(f"data.page is {page}, but this TIFF's pages are 0 to {len(pages) - 1}")
    return pages[page]
