"""Finding the image that a row of a table means."""

import os
import re
from collections.abc import Sequence
from itertools import filterfalse, takewhile
from unicodedata import normalize
from urllib.parse import unquote

from discreta.data.folders import IMAGE_SUFFIXES, Folder
from discreta.data.split_names import split_in
from discreta.errors import DiscretaError, first_few

_FEW = 1000  # for more names, a listing is quicker than asking after each file
# What Label Studio puts before an uploaded file's name, and pandas after a whole number.
_ADDED = re.compile(r"^[0-9a-f]{8}-|(?<=\d)\.0$")


def locate(
    names: Sequence[str],
    hints: Sequence[str | None],
    places: Sequence[str],
    home: Folder,
    source: str,
) -> list[str]:
    """Return the file that each name in `source` means.

    A name is a path from the first of `places` that holds any of the files. Failing that, it is
    sought by its last part under `home`, where a hint of its split decides between namesakes.
    """
    names = [name.strip().replace("\\", "/") for name in names]
    place = next((p for p in places if any(_at(p, name) for name in names[:100])), None)
    found: list[str | None] = [None] * len(names)
    if place:
        listed = set(home.all_images()) if len(names) > _FEW else set()
        paths = ((f"{place.removesuffix('/')}/{name}", name) for name in names)
        found = [path if path in listed else _at(place, name) for path, name in paths]
    if not all(found):
        index = _Index(home, set(filter(None, found)), source)
        rows = zip(found, names, hints, strict=True)
        found = [path or index.find(name, hint) for path, name, hint in rows]
    if missing := [name for name, path in zip(names, found, strict=True) if path is None]:
        raise DiscretaError(
            f"{source}: {len(missing):,} of its images are not in {home.path}: {first_few(missing)}"
        )
    return list(filter(None, found))


def _at(place: str, name: str) -> str | None:
    # macOS spells accents in file names differently from a typed table.
    for form in [name] if name.isascii() else [name, *(normalize(f, name) for f in ("NFC", "NFD"))]:
        if os.path.isfile(path := os.path.normpath(form if form[:1] == "/" else f"{place}/{form}")):  # noqa: PTH113
            return path
    return None


def _key(name: str) -> str:
    return normalize("NFC", name).lower().replace(" ", "_")  # as uploads are renamed


class _Index:
    """The images under a folder, by their names without the suffix.

    A row whose own file is missing must not get a namesake, so `find` is wary of other folders.
    """

    def __init__(self, home: Folder, taken: set[str], source: str) -> None:
        self._source, self._has_exact_paths = source, bool(taken)
        self._named: dict[str, tuple[str, ...]] = {}
        self._splits: dict[str, str | None] = {}
        for folder in home.tree():
            self._splits[folder.path] = _split_of(folder.path[len(home.path) :].split("/"))
            for path in filterfalse(taken.__contains__, folder.images_and_masks()):
                key = _key(path[len(folder.prefix) : path.rindex(".")])
                self._named[key] = (*self._named.get(key, ()), path)
        # Where train/ and test/ both number their files from 1, a table means the training ones.
        repeated = (paths for paths in self._named.values() if len(paths) > 1)
        self._default = "train" if any(len({*map(self._split, p)}) > 1 for p in repeated) else None
        self._strict = {*self._splits.values()} - {None} if self._default or taken else set()

    def _split(self, path: str) -> str | None:
        return self._splits.get(path.rpartition("/")[0])

    def _called(self, key: str) -> Sequence[str]:
        if not key.endswith(IMAGE_SUFFIXES):
            return self._named.get(key, ())
        start, _, suffix = key.rpartition(".")
        return [path for path in self._named.get(start, ()) if path.lower().endswith(f".{suffix}")]

    def find(self, name: str, hint: str | None) -> str | None:
        if name.startswith("/data/") or "://" in name:  # Label Studio's, or any other address
            name = unquote(re.sub(r"^.*\?d=|\?.*$", "", name))
        *folders, last = _key(name).split("/")
        found = self._called(last) or self._called(_ADDED.sub("", last))
        hint = (_split_of(folders[::-1]) if folders else None) or hint or self._default
        if hint in self._strict:
            found = [path for path in found if self._split(path) == hint]
        if folders and self._has_exact_paths:
            found = [path for path in found if _likeness(path, name)[0]]
        if len(found) > 1:
            best = max(_likeness(path, name) for path in found)
            found = sorted(path for path in found if _likeness(path, name) == best)
        if len(found) > 1:
            raise DiscretaError(
                f"{self._source}: {name} could be {' or '.join(found[:2])}; "
                "give its folder and suffix in the table"
            )
        return found[0] if found else None


def _split_of(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(split_in, folders)), None)


def _likeness(path: str, name: str) -> tuple[int, bool]:
    """Return how many of the last folders agree, and whether the letter case does."""
    pairs = zip(*(_key(text).split("/")[-2::-1] for text in (path, name)), strict=False)
    agreeing = takewhile(lambda pair: pair[0] == pair[1], pairs)
    return len(list(agreeing)), name.rpartition("/")[2] in path.rpartition("/")[2]
