"""What a model wants with each image, a label or captions, and the names that each goes by."""

import json
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from discreta.data.captioned import Captioned, clean_captions
from discreta.data.folders import CAPTION_SUFFIXES
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.data.tables import Names, find_column
from discreta.errors import DiscretaError, first_few

Values = tuple[str, ...]


@dataclass(frozen=True)
class Target:
    noun: str
    columns: Names
    suffixes: tuple[str, ...]
    """Of a file that holds it for the image of the same name, the preferred first."""
    clean: Callable[[Any], Values]
    """Returns the labels or captions in a cell."""
    combine: Callable[[FileImages, Sequence[Values]], Any]

    def column_among(self, columns: Sequence[str], source: str) -> str | None:
        return find_column(columns, self.columns, self.noun, source)

    def of_record(self, record: Any) -> Values:
        """Return what the JSON object of one image holds."""
        keys = [key for tier in self.columns for key in tier if isinstance(record, Mapping)]
        return next(filter(None, (self.clean(record.get(key)) for key in keys)), ())

    def split(self, images: FileImages, values: Sequence[Values], source: str) -> Any:
        """Return `Labelled` or `Captioned` images, of which each must have its values."""
        if missing := [images.path(i) for i, found in enumerate(values) if not found]:
            raise DiscretaError(
                f"{source}: {len(missing):,} images have no {self.noun}: {first_few(missing)}"
            )
        return self.combine(images, values)


def _clean_labels(cell: Any) -> Values:
    if isinstance(cell, str):
        return _labels_in(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("choices")
    cells = cell if isinstance(cell, list) else [cell]
    return tuple(label for item in cells if item is not None for label in _labels_in(str(item)))


@lru_cache(maxsize=2**15)  # so the images of a class share one tuple
def _labels_in(text: str) -> Values:
    if text.startswith(('{"choices"', '["')):  # as Label Studio writes several choices
        with suppress(ValueError):
            return _clean_labels(json.loads(text))
    return (unicodedata.normalize("NFC", text.strip()),) if text.strip() else ()


def _labelled(images: FileImages, labels: Sequence[Values]) -> Labelled:
    """Join several labels in one, which is refused later unless labels are taken as they are."""
    return Labelled.from_names(images, [";".join(found) for found in labels])


def _captioned(images: FileImages, captions: Sequence[Values]) -> Captioned:
    return Captioned(images, np.arange(len(images)), list(captions))


LABELS = Target(
    "label",
    [
        ("label", "class", "category", "target", "labels", "class_name"),
        ("label_name", "category_name", "classes", "choice", "choices", "fine_label", "cls"),
        ("breed", "species", "diagnosis", "dx"),
        ("class_id", "label_id", "category_id"),
    ],
    (".cls", ".class", ".label", ".json"),
    _clean_labels,
    _labelled,
)
CAPTIONS = Target(
    "caption",
    [("text", "caption", "prompt", "captions"), ("txt",)],
    (*CAPTION_SUFFIXES, ".json"),
    clean_captions,
    _captioned,
)
