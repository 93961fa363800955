"""Telling from the name of a folder, a table or a shard which split it holds."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from discreta.errors import DiscretaError

SPLITS = ("train", "validation", "test")
_USUAL = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = {**_USUAL, "eval": "validation", "evaluation": "validation", "holdout": "test"}
_FILLER = (
    "(?:(?:data)?sets?|data|split|dir|folder|files?|images?|imgs?|photos?|pictures?|"
    "labels?|class(?:es)?|annotations?|captions?|metadata)"
)
_ANY_WORD = re.compile("|".join(_WORDS), re.IGNORECASE)


class _Name(NamedTuple):
    text: str
    split: str
    rest: frozenset[str]
    """The words that say something else: "seg" in `seg_train`, but none in `training_set2`."""


def _parse(text: str) -> _Name | None:
    if not _ANY_WORD.search(text):  # as in nearly all of thousands of classes
        return None
    words = {word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", text)}
    words = {re.sub(f"{_FILLER}$", "", word) if word not in _WORDS else word for word in words}
    splits = {_WORDS[word] for word in words if word in _WORDS}
    return (
        _Name(text, min(splits), frozenset(words - {"", "v", *_WORDS}))
        if len(splits) == 1
        else None
    )


def is_usual(name: str) -> bool:
    """Whether the name is a split's and nothing more, as `val` is and `val_images` is not."""
    return name.lower() in _USUAL


def is_generic(name: str) -> bool:
    """Whether the name is one such as `images`, which cannot be meant as a class."""
    return bool(re.fullmatch(rf"{_FILLER}|unknown|unlabell?ed", name.lower()))


@lru_cache(maxsize=4096)  # tables ask about the same few folders in every row
def split_in(name: str) -> str | None:
    """Return the split that a name mentions. Only use it where no class could be meant."""
    return parsed.split if (parsed := _parse(name)) else None


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each name that has one, judged by the company that it keeps.

    `seg_train` and `seg_test` are splits, and `bullet_train` and `test_tube` are not.
    """
    parsed = [name for name in map(_parse, sorted(names)) if name]
    shared = {name.rest for name in parsed if name.split == "train"}
    shared &= {name.rest for name in parsed if name.split != "train"}
    found = [name for name in parsed if not name.rest or name.rest in shared]
    is_alone = len({name.split for name in found}) < 2
    return {name.text: name.split for name in found if is_usual(name.text) or not is_alone}


def by_split(names: Iterable[str], place: str) -> dict[str, str]:
    """Return the one name of each split. A usual name comes before others, such as `val_old`."""
    named, chosen = splits_among(names), {}
    for split in SPLITS:
        rivals = [name for name in named if named[name] == split]
        usual = list(filter(is_usual, rivals))
        if len(usual or rivals) == 1:
            chosen[split] = (usual or rivals)[0]
        elif usual or (rivals and split == "train"):
            both = " and ".join((usual or rivals)[:2])
            raise DiscretaError(f"{place}: {both} are both the {split} split; keep one")
    return chosen


def splits_of_folders(folders: Collection[str], classes: Collection[str] = ()) -> dict[str, str]:
    """Return the split of each relative folder: that of a folder on its path, or else "train"."""
    named = splits_among({part for folder in folders for part in folder.split("/")} - {*classes})
    if "train" not in named.values():  # then these are more likely ordinary words
        named = {name: split for name, split in named.items() if name not in ("valid", "dev")}
    found = {f: next((named[p] for p in f.split("/") if p in named), "train") for f in folders}
    return found if "train" in found.values() else dict.fromkeys(folders, "train")
