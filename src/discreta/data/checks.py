"""Faults that a split may have in any layout, found before any image is decoded."""

from collections.abc import Collection
from typing import Any

from discreta.data import tiff
from discreta.data.accounting import paths_of
from discreta.data.captioned import Captioned
from discreta.data.decoding import check_header
from discreta.data.labelled import Labelled
from discreta.data.spellings import several_in_one, several_labels
from discreta.data.tables import MAX_CAPTION
from discreta.errors import DiscretaError

_TIFFS_TRIED = 200  # the check for damaged images meets the rest


def refuse_stacks(images: Any) -> None:
    """Raise for a TIFF whose page is not chosen, among a few of them."""
    paths = enumerate(paths_of(images))
    rows = [row for row, path in paths if path.lower().endswith(tiff.SUFFIXES)]
    for row in rows[:: len(rows) // _TIFFS_TRIED + 1]:
        try:
            check_header(images.encoded(row), images.decoding)
        except tiff.PageError:
            raise
        except DiscretaError:  # the check for damaged images names it
            continue


def refuse_several_labels(splits: Collection[Labelled], exempt: set[str]) -> None:
    several = several_in_one({name for split in splits for name in split.classes} - exempt)
    for split in splits if several else ():
        for path, label in zip(paths_of(split.images), split.labels.tolist(), strict=False):
            if (name := split.classes[label]) in several:
                raise several_labels(f"{path}, labelled {name!r}", several[name])


def refuse_long_captions(split: Captioned) -> None:
    for row, captions in zip(split.rows.tolist(), split.captions, strict=True):
        if (length := max(map(len, captions))) > MAX_CAPTION:
            raise DiscretaError(
                f"{split.images.name(row)}: its caption has {length:,} characters, and the limit "
                f"is {MAX_CAPTION:,}; shorten it"
            )
