"""Telling a folder of segmentation masks from a class, which may be called `masks` too."""

import re
from collections.abc import Iterable
from itertools import islice
from unicodedata import normalize

from discreta.data.decoding import read_image
from discreta.data.split_names import is_usual
from discreta.errors import DiscretaError

FEW_FOLDERS = 8  # among more, only a folder such as `images` is compared with the others

_MASK_NAME = re.compile(
    r"mask|segment|label|annot|truth|trimap|manual|matte|semantic|panoptic|instance|"
    r"(?<![a-z])(gt|segs?(?![a-z])|targets?$)"
)
_PICTURES_NAME = re.compile(
    r"image|img|rgb|jpe?g|^(frame|input|original|raw|photo|picture|scan)s?$"
)
# What tells a picture's name from its mask's, as in `x_leftImg8bit` and `x_gtFine_labelIds`.
_MARKS = re.compile(
    r"leftimg8bit|gt(fine|coarse).*|segmentation|seg|masks?|labels?|manual\d|training|test|"
    r"image|img|gt|[\W_]"
)
_LOSSLESS = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm")
_MASKS_TRIED = 50
_PICTURES_TRIED = 5000
_MOST_COLOURS = 32


def is_named_as_masks(name: str) -> bool:
    return bool(_MASK_NAME.search(name.lower()))


def are_masks(name: str, files: Iterable[str], beside: str, pictures: Iterable[str]) -> bool:
    """Whether the images in the folder `name` are masks of those in the folder `beside`.

    Classes often number their files alike, so pairs of names need two more signs.
    """
    files = list(islice(files, _MASKS_TRIED))
    if (name.lower(), beside.lower()) == ("masks", "images"):  # there may be one for each object
        return bool(files) and any(pictures)
    is_named = is_named_as_masks(name)
    is_lossless = all(file.lower().endswith(_LOSSLESS) for file in files)
    if is_named_as_masks(beside) or not (is_named or is_lossless):
        return False
    named = {_key(_stem(picture)): picture for picture in islice(pictures, _PICTURES_TRIED)}
    found = ((file, _picture_of(file, named)) for file in files)
    pairs = [(file, picture) for file, picture in found if picture]
    if not pairs or 2 * len(pairs) < min(len(files), len(named)):
        return False
    mask, picture = pairs[0]
    has_source = (
        bool(_PICTURES_NAME.search(beside.lower()))
        or (is_usual(beside) and name.startswith(beside))  # `train_labels` beside `train`
        or (is_lossless and not picture.lower().endswith(_LOSSLESS))
    )
    if is_named and has_source:
        return True
    is_numbered = _key(_stem(mask)).isdigit()
    return (is_named or has_source or not is_numbered) and _look_like_masks(pairs[:4])


def _stem(path: str) -> str:
    return normalize("NFC", path.rpartition("/")[2].rpartition(".")[0]).lower()


def _key(stem: str) -> str:
    return _MARKS.sub("", stem)


def _picture_of(mask: str, pictures: dict[str, str]) -> str | None:
    stem = _stem(mask)
    return pictures.get(_key(stem)) or pictures.get(_key(re.sub(r"[-_.][a-z]+$", "", stem)))


def _look_like_masks(pairs: list[tuple[str, str]]) -> bool:
    """Whether each has a few flat colours, and the size of its picture, which has many."""
    most = 0
    for files in pairs:
        try:
            mask, picture = map(read_image, files)
        except DiscretaError:  # the check for damaged images names it
            return False
        colours = mask.getcolors(_MOST_COLOURS)
        if not colours or mask.size != picture.size or picture.getcolors(_MOST_COLOURS):
            return False
        most = max(most, len(colours))
    return most > 1
