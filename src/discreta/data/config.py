"""The keys on reading data, which both models share."""

from typing import Any

from discreta.config import Interval, Section

BEFORE_VERSION_2: dict[str, Any] = {
    "data.find_copies": False,
    "data.pixel_range": None,
}
"""What each of these keys meant while a stored config lacked it, for both models' migrations."""


class DataSection(Section):
    find_copies: bool = True
    """Keep copies of an image in one split, and do not train on copies of held-out images."""
    pixel_range: Interval | None = None
    """Black and white in images of more than 8 bits. By default, found from the data."""
    skip_damaged: bool = False
    """Decode every file before training, and skip and count those that fail."""
