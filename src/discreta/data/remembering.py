"""A folder of arrays that spare later runs some work. To lose it costs time, and nothing else."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from discreta.console import warn
from discreta.errors import DiscretaError
from discreta.files import replacing

VERSION = 1
"""Of the digests, the sketches and the search for copies. Each version has folders of its own."""


def cache_home(cache_dir: str | None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "discreta")
    return Path(cache_dir or usual).expanduser()


class Memory:
    """Rows of arrays, each under a 64-bit key, in files that are written once and never changed."""

    def __init__(self, cache_dir: str | None, subject: bytes) -> None:
        name = f"content-v{VERSION}-{hashlib.sha256(subject).hexdigest()[:24]}"
        self._folder = cache_home(cache_dir) / name

    def recall(self, keys: np.ndarray, name: str, into: np.ndarray) -> np.ndarray:
        """Fill `into` with the rows of one array, and return a mask of the keys that were found."""
        found = np.zeros(len(keys), dtype=bool)
        order = np.argsort(keys)
        ordered = keys[order]
        for path in self._folder.glob("*.npz"):
            # A zip file has checksums, so the rows of a damaged one count as unknown.
            with (
                suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
                np.load(path) as file,
            ):
                stored = file["keys"]
                places = np.searchsorted(ordered, stored).clip(max=len(keys) - 1)
                if (wanted := ordered[places] == stored).any():
                    into[order[places[wanted]]] = file[name][wanted]
                    found[order[places[wanted]]] = True
        return found

    def keep(self, keys: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        if not len(keys):
            return
        name = hashlib.sha256(keys.tobytes()).hexdigest()[:24]
        try:
            with replacing(self._folder / f"{name}.npz", reserved=True) as scratch:
                np.savez(scratch, keys=keys, **arrays)  # type: ignore[arg-type]
        except DiscretaError:
            warn(
                f"{self._folder.parent}: cannot write there, so the images will be read again at "
                "the next start; data.cache_dir chooses another folder"
            )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for any other process that fills this memory, so that one rank does the work."""
        with ExitStack() as stack:
            with suppress(OSError, ImportError):  # without a lock, each does the work for itself
                import fcntl

                self._folder.mkdir(parents=True, exist_ok=True)
                fcntl.lockf(stack.enter_context((self._folder / ".lock").open("a")), fcntl.LOCK_EX)
            yield
