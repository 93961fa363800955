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
    """Return the file that each name in `source` means, as `search` finds it."""
    found = search(names, hints, places, home, source)
    if missing := [name for name, path in zip(names, found, strict=True) if path is None]:
        raise DiscretaError(
            f"{source}: {len(missing):,} of its images are not in {home.path}: {first_few(missing)}"
        )
    return list(filter(None, found))


def search(
    names: Sequence[str],
    hints: Sequence[str | None],
    places: Sequence[str],
    home: Folder,
    source: str,
    keeps_folders: bool = False,
) -> list[str | None]:
    """Return the file that each name in `source` means, or None.

    A name is a path from the first of `places` that holds any of the files. Failing that, it is
    sought by its last part under `home`, where a hint of its split decides between namesakes.
    With `keeps_folders`, all names must agree with their file's folder if some do.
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
        index.needs_folder |= keeps_folders and any(map(index.in_its_folder, names))
        rows = zip(found, names, hints, strict=True)
        found = [path or index.find(name, hint) for path, name, hint in rows]
    return found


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
        self.needs_folder = bool(taken)
        self._source = source
        self._named: dict[str, list[str]] = {}
        self._by_folder: dict[str, dict[str, list[str]]] = {}
        self._splits: dict[str, str | None] = {}
        for folder in home.tree(with_masks=False):
            self._splits[folder.path] = _split_of(folder.path[len(home.path) :].split("/"))
            for path in filterfalse(taken.__contains__, folder.images_and_masks()):
                key = _key(path[len(folder.prefix) : path.rindex(".")])
                self._named.setdefault(key, []).append(path)
        # Where train/ and test/ both number their files from 1, a table means the training ones.
        repeated = (paths for paths in self._named.values() if len(paths) > 1)
        self._default = "train" if any(len({*map(self._split, p)}) > 1 for p in repeated) else None
        self._strict = {*self._splits.values()} - {None} if self._default or taken else set()

    def _split(self, path: str) -> str | None:
        return self._splits.get(path.rpartition("/")[0])

    def _called(self, key: str, folder: str | None = None) -> Sequence[str]:
        start, _, suffix = key.rpartition(".") if key.endswith(IMAGE_SUFFIXES) else (key, "", "")
        paths = self._named.get(start, [])
        if folder is not None:
            # Thousands of classes may each have a `1.jpg`, and are sorted out only once.
            groups = self._by_folder.get(start) or _by_folder(paths)
            if len(paths) > 1:
                self._by_folder[start] = groups
            paths = groups.get(folder, [])
        return [path for path in paths if path.lower().endswith(f".{suffix}")] if suffix else paths

    def in_its_folder(self, name: str) -> Sequence[str]:
        *folders, last = _key(name).removeprefix("./").split("/")
        return self._called(last, folders[-1]) if folders else ()

    def find(self, name: str, hint: str | None) -> str | None:
        if name.startswith("/data/") or "://" in name:  # Label Studio's, or any other address
            name = unquote(re.sub(r"^.*\?d=|\?.*$", "", name))
        *folders, last = _key(name).split("/")
        hint = (_split_of(folders[::-1]) if folders else None) or hint or self._default
        found = self.in_its_folder(name)
        is_in_its_folder = bool(found)
        if not found:
            folder = folders[-1] if folders and self.needs_folder else None
            found = self._called(last, folder) or self._called(_ADDED.sub("", last), folder)
        if hint in self._strict:
            own = [path for path in found if self._split(path) == hint]
            found = own or [path for path in found if is_in_its_folder and not self._split(path)]
        if len(found) > 1:
            best = max(_likeness(path, name) for path in found)
            found = sorted(path for path in found if _likeness(path, name) == best)
        if len(found) > 1:
            raise DiscretaError(
                f"{self._source}: {name} could be {' or '.join(found[:2])}; "
                "give its folder and suffix in the table"
            )
        return found[0] if found else None


def _by_folder(paths: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(_key(path.rsplit("/", 2)[1]), []).append(path)
    return groups


def _split_of(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(split_in, folders)), None)


def _likeness(path: str, name: str) -> tuple[int, bool]:
    """Return how many of the last folders agree, and whether the letter case does."""
    pairs = zip(*(_key(text).split("/")[-2::-1] for text in (path, name)), strict=False)
    agreeing = takewhile(lambda pair: pair[0] == pair[1], pairs)
    return len(list(agreeing)), name.rpartition("/")[2] in path.rpartition("/")[2]
