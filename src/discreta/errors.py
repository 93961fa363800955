"""The errors that a user can put right."""

from collections.abc import Sequence


class DiscretaError(Exception):
    """A mistake in a config, a path or a file. The message names the cause."""


class DamagedFileError(DiscretaError):
    """A file that is truncated, or differs from what was written."""


class StoppedError(DiscretaError):
    """Training met a signal, saved a checkpoint and stopped."""

    def __init__(self, message: str, signal_number: int = 2) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def first_few(items: Sequence[object], limit: int = 5) -> str:
    """Return the first items as text for a message, with a count of the rest."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
