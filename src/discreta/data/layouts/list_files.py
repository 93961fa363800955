"""Finding and reading the files that list which images are in each split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from discreta.data.folders import IMAGE_SUFFIXES, Folder, stem
from discreta.data.layouts.listings import candidates
from discreta.data.layouts.reader import Survey, Unused
from discreta.data.layouts.rows import file_column, row_splits
from discreta.data.locating import search
from discreta.data.split_names import SPLITS, split_in
from discreta.data.tables import TABLE_SUFFIXES
from discreta.errors import DiscretaError
from discreta.files import read_json, read_text

LIST_SUFFIXES = (".txt", ".lst", ".list")
_SPLIT_WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?=[A-Z]))"
    r"(?i:(train)(?:[-_]?val|ing)?|(val)(?:idation|id)?|(test)(?:ing)?|(dev|eval))"
)
_OF_ALL_SPLITS = re.compile(r"train.*test|partition|^(?:data_?)?splits?$", re.IGNORECASE)
_ONLY_SPLITS = re.compile(r"^(?:train.test.|data_?)?splits?$|partition$", re.IGNORECASE)
_NO_LIST = re.compile(r"(?<![a-z])logs?(?![a-z])|result|pred|submission|metric|wrong|error|readme")
_FILLER = re.compile(r"list|images?|imgs?|files?|names?|ids?|sets?|splits?|[\W\d_]")
_UP_TO_SUFFIX = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?(?:[\s,;]+(.*))?", re.IGNORECASE
)
_NUMBERS = re.compile(r"-?\d+(?:\s+-?[\d.]+)+")
_MOST_IN_A_FOLDER = 500  # more are a file for each image
_DEEPEST = 3


class Entry(NamedTuple):
    split: str
    label: str
    """Empty if the line has none."""


class Listing(NamedTuple):
    """Lists that belong together, and what they say of each image."""

    files: list[str]
    entries: dict[str, Entry]
    missing: list[Unused]

    @property
    def has_labels(self) -> bool:
        labels = {e.label for e in self.entries.values() if e.label or e.split != "test"}
        # VOC's lists for each class say with 1 and -1 whether it is in the image.
        return len(labels) > 1 and not labels & {"", "-1"}

    @property
    def has_training(self) -> bool:
        return any(entry.split == "train" for entry in self.entries.values())


class _Line(NamedTuple):
    name: str
    entry: Entry


def list_files(folder: Folder, survey: Survey) -> list[str]:
    """Return the files whose names, or columns, say that they may list splits."""
    found = []
    for sub in folder.tree():
        if sub.path.count("/", len(folder.path)) <= _DEEPEST:
            files = sub.files((*LIST_SUFFIXES, ".csv", ".tsv", ".json", ".mat"))
            named = [file for file in files if _is_named_as_list(stem(file))]
            pictures = {n for image in sub.images() for n in _names(image)} if named else set()
            named = [file for file in named if stem(file) not in pictures]
            found += named if len(named) <= _MOST_IN_A_FOLDER else []
    for table in candidates(folder):
        with suppress(DiscretaError):
            if table not in found and table.endswith(".csv") and row_splits(survey.table(table)):
                found.append(table)
    return found


def _names(image: str) -> tuple[str, str]:
    return stem(image), image.rpartition("/")[2]


def _is_named_as_list(name: str) -> bool:
    mentions = _SPLIT_WORD.search(name) or _OF_ALL_SPLITS.search(name)
    return bool(mentions) and not _NO_LIST.search(name.lower())


def family_of(file: str) -> tuple[str, str, str, tuple[int, ...]]:
    """Return what the lists of one division share: other words, suffix, folder and numbers."""
    name, path = _SPLIT_WORD.sub("", stem(file)), Path(file)
    suffix = "" if path.suffix.lower() in LIST_SUFFIXES else path.suffix
    numbers = tuple(map(int, re.findall(r"\d+", name)))
    return _FILLER.sub("", name.lower()), suffix, str(path.parent), numbers


def _first_folds(files: Sequence[str], survey: Survey) -> list[list[str]]:
    """Return the families of lists, the plainest first. Of numbered folds, the first counts."""
    families: dict[tuple[str, ...], dict[tuple[int, ...], list[str]]] = defaultdict(dict)
    for file in sorted(files, key=family_of):
        words, suffix, folder, numbers = family_of(file)
        families[words, suffix, folder].setdefault(numbers, []).append(file)
    chosen = []
    for folds in families.values():
        whole = [fold for fold in folds.values() if len(fold) > 1]
        # Without a whole fold, the numbers are years or parts: `train2017`, `test2018`.
        chosen.append(whole[0] if whole else [fold[0] for fold in folds.values()])
        if whole and () in folds and folds[()] is not whole[0]:  # one test list for all folds
            chosen[-1] = [*folds[()], *whole[0]]
        others = (file for fold in whole[1:] for file in fold)
        survey.reasons.update(dict.fromkeys(others, "another fold; give its path to use it"))
    return chosen


def read_lists(files: Sequence[str], folder: Folder, survey: Survey) -> list[Listing]:
    """Return the families of lists that name images under the folder."""
    families = _first_folds(files, survey)
    lines = {file: _lines(file, folder, survey) for family in families for file in family}
    every = [line for own in lines.values() for line in own]
    names = [line.name for line in every]
    hints = [line.entry.split for line in every]
    paths = iter(search(names, hints, [], folder, folder.path, keeps_folders=True))
    listings = []
    for family in families:
        listing = Listing([], {}, [])
        for file in family:
            _add(listing, file, [(line, next(paths)) for line in lines[file]])
        if listing.entries:
            listings.append(listing)
    return listings


def _add(listing: Listing, file: str, found: list[tuple[_Line, str | None]]) -> None:
    if not any(path for _, path in found):
        if _ONLY_SPLITS.search(stem(file)) and not file.lower().endswith(".json"):
            raise DiscretaError(
                f"{file}: no line gives an image that is here and its split, such as "
                "'cat/1.jpg test'. Test images would train; correct the file, or move it away"
            )
        return
    listing.files.append(file)
    for line, path in found:
        if path is None:
            listing.missing.append(Unused(f"{file}/{line.name}", "it is listed, but is not there"))
            continue
        # An image that is also in `trainval.txt` is held out.
        earlier = listing.entries.get(path, line.entry)
        listing.entries[path] = max(earlier, line.entry, key=lambda e: SPLITS.index(e.split))


def _lines(file: str, folder: Folder, survey: Survey) -> list[_Line]:
    is_plain = not family_of(file)[0]
    try:
        lines = list(_of_any_kind(file, survey))
    except DiscretaError as error:
        if is_plain or _OF_ALL_SPLITS.search(stem(file)):
            raise
        survey.reasons[file] = str(error).removeprefix(file).lstrip(":, ")
        return []
    if not is_plain and all(len(line.name) < 4 and line.name.isdigit() for line in lines):
        return []  # `train_counts.txt` does not mean 0.png and 1.png
    place = Path(file).parent
    if str(place) != folder.path and lines and os.path.isfile(place / lines[0].name):  # noqa: PTH113
        return [line._replace(name=f"{place.name}/{line.name}") for line in lines]
    return lines


def split_of(file: str) -> str | None:
    """Return the split that a file lists, or None if it has them all."""
    match = None if _OF_ALL_SPLITS.search(stem(file)) else _SPLIT_WORD.search(stem(file))
    return split_in(match[match.lastindex or 0]) if match else None


def _of_any_kind(file: str, survey: Survey) -> Iterator[_Line]:
    split = split_of(file)
    if file.lower().endswith(".json"):
        return _of_json(file, split)
    if file.lower().endswith(".mat"):
        return _of_matlab(file, split)
    if file.lower().endswith(TABLE_SUFFIXES):
        with suppress(DiscretaError):  # then it may be a list without a header
            table = survey.table(file)
            names = table.columns[file_column(table)]
            splits = row_splits(table) or [split or ""] * len(names)
            rows = zip(names, splits, strict=True)
            return (_Line(str(name), Entry(own, "")) for name, own in rows if own)
    rows_of_text = [_parsed(line) for line in read_text(file).split("\n") if line.strip()]
    lines = _of_one_split(rows_of_text, split) if split else _of_all_splits(rows_of_text, file)
    return _by_number(lines, Path(file).parent)


def _by_number(lines: Iterator[_Line], folder: Path) -> Iterator[_Line]:
    """Look each number up in CUB's `images.txt`, and its label too if no folder gives one."""
    names = _numbered(folder / "images.txt")
    labels = _numbered(folder / "image_class_labels.txt")
    classes = _numbered(folder / "classes.txt") if labels else {}
    for key, (split, label) in lines:
        name = names.get(key, key)
        name = name if name.lower().endswith(IMAGE_SUFFIXES) else key
        if key in labels and "/" not in name:
            label = classes.get(labels[key], labels[key])
        yield _Line(name, Entry(split, label))


def _numbered(path: Path) -> dict[str, str]:
    rows = (line.split(None, 1) for line in read_text(path).split("\n")) if path.is_file() else ()
    return {cells[0]: cells[1].strip() for cells in rows if len(cells) == 2}


def _parsed(line: str) -> tuple[str, str]:
    """Return the name in a line, and what follows it."""
    line = line.strip().lstrip('"')
    if match := _UP_TO_SUFFIX.fullmatch(line):
        return re.sub(r"^(?:\d+\s+)+(?=\S+/)", "", match[1]), (match[2] or "").strip('" ,;')
    if "/" in line:  # a class's name may have spaces
        match = re.fullmatch(r"(.+/[^\t,;]+?)(?:[\s,;]+(-?\d+))?[\s,;]*", line)
    match = match or re.fullmatch(r"([^\s,;]*)[\s,;]*(.*)", line)
    assert match
    return match[1].strip('"'), (match[2] or "").strip('" ,;')


def _of_one_split(rows: list[tuple[str, str]], split: str) -> Iterator[_Line]:
    """Of several numbers after a name the first is its class, unless all are flags for classes."""
    are_flags = all(set(rest.split()) <= {"0", "1", "-1"} for _, rest in rows)
    for name, rest in rows:
        if _NUMBERS.fullmatch(rest):
            rest = ";".join(rest.split()) if are_flags else rest.split()[0]
        elif rest.lower().endswith(IMAGE_SUFFIXES):  # its mask
            rest = ""
        yield _Line(name, Entry(split, rest))


def _of_all_splits(rows: list[tuple[str, str]], file: str) -> Iterator[_Line]:
    """Read a name and its split on each line: a word, CUB's flag, or CelebA's number."""
    values = {rest for _, rest in rows}
    if re.search("train.*test", stem(file).lower()) and "2" not in values:
        meanings = {"1": "train", "0": "test"}
    elif "2" in values and "3" not in values:
        meanings = {"0": "train", "1": "validation", "2": "test"}
    elif "1" in values:
        raise DiscretaError(
            f"{file}: its numbers do not say which split is which; "
            "write train, val or test in their place, or move the file away"
        )
    else:
        meanings = {}
    for name, rest in rows:
        if split := meanings.get(rest) or split_in(rest):
            yield _Line(name, Entry(split, ""))


def _of_matlab(file: str, split: str | None) -> Iterator[_Line]:
    """Read the variable `file_list`, as Stanford Dogs has it."""
    from scipy.io.matlab import MatReadError, loadmat  # `predict` does without scipy

    with suppress(MatReadError, NotImplementedError, ValueError):  # then it is no such list
        names = loadmat(file, variable_names=["file_list"], squeeze_me=True).get("file_list", ())
        if split:
            yield from (_Line(str(name).strip(), Entry(split, "")) for name in np.ravel(names))


def _of_json(file: str, split: str | None) -> Iterator[_Line]:
    """Read a list of names, or an object with one for each class or each split."""
    if split and family_of(file)[0]:  # such as COCO's `instances_train2017.json`, which is huge
        return
    content = read_json(Path(file))
    for key, names in content.items() if isinstance(content, dict) else [("", content)]:
        if isinstance(names, list) and (own := split or split_in(key)):
            yield from (_Line(name, Entry(own, "")) for name in names if isinstance(name, str))
