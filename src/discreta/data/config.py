"""The keys on reading data, which both models share."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

from pydantic import NonNegativeInt

from discreta.config import Document, Interval, Section
from discreta.data.decoding import Decoding
from discreta.errors import DiscretaError
from discreta.versions import Format

BEFORE_VERSION_2: dict[str, Any] = {
    "data.class_folders": "outer",
    "data.find_copies": False,
    "data.legacy_layouts": True,
    "data.legacy_pixels": True,
    "data.page": None,
    "data.pixel_range": None,
    "data.verbatim_labels": True,
}
"""What each of these keys meant while a stored config lacked it, for both models' migrations."""

READING_KEYS = ("class_folders", "page", "skip_damaged", "verbatim_labels")
"""The keys that errors in reading name, which every command that reads a data set takes."""


class DataSection(Section):
    class_folders: Literal["outer", "inner"] | None = None
    """Which folders are the classes where that is in doubt, as in `site_a/cat`, `site_b/cat`."""
    verbatim_labels: bool = False
    """Take labels as they are: `Cat` is not `cat`, `1.0` is not `1`, and `a;b` is one label."""
    page: NonNegativeInt | None = None
    """The page to read of each TIFF that has several, counted from 0."""
    find_copies: bool = True
    """Keep copies of an image in one split, and do not train on copies of held-out images."""
    pixel_range: Interval | None = None
    """Black and white in images of more than 8 bits. By default, found from the data."""
    skip_damaged: bool = False
    """Decode every file before training, and skip and count those that fail."""
    legacy_layouts: bool = False
    """Set in runs that began without lists of splits, absent labels and the checks of layouts."""
    legacy_pixels: bool = False
    """Set in models that learned from first TIFF pages, and 8 bits of 16-bit colour PNG or LZW."""

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.page, self.legacy_pixels)

    def for_other_data(
        self, overrides: Sequence[str] = (), allowed: Collection[str] = READING_KEYS
    ) -> Self:
        """Return the keys to read other data with than a run's own, under `data.KEY=VALUE` words.

        A model must see pixels as it did in training, but layouts are read by today's rules.
        """
        keys = [f"data.{key}" for key in allowed]
        for override in overrides:
            if override.partition("=")[0].strip() not in keys:
                raise DiscretaError(
                    f"'{override}': this command takes only {', '.join(keys)}, as key=value"
                )
        given = _Overrides.load(None, overrides).data.model_dump(exclude_unset=True)
        return self.model_copy(update={"legacy_layouts": False, **given})


class _Overrides(Document):
    format = Format("config")

    data: DataSection = DataSection()
