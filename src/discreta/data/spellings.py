"""Which spellings of a label are one class, and which labels are several in one."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from discreta.errors import DiscretaError, first_few

AS_THEY_ARE = "set data.verbatim_labels=true"
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_ITEM = r"""(?:'[^']*'|"[^"]*"|-?\d+(?:\.\d*)?)"""
_LIST = re.compile(rf"[\[({{] ?{_ITEM}(?:(?:, ?| ){_ITEM})*,? ?[\])}}]")
_MOST_PARTS = 100


def plain_label(name: str) -> str:
    """Return what the spellings of a label share that differ in white space or Unicode form."""
    visible = re.sub("[\u200b\ufeff]", "", name)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def _listed(label: str) -> list[str]:
    """Return the items of a list as Python or NumPy prints it, or none for another text."""
    if _LIST.fullmatch(label):
        return [item[1:-1] if item[0] in "'\"" else item for item in re.findall(_ITEM, label)]
    is_bare_list = label.startswith("[") and label.endswith("]") and "," in label
    return [item.strip() for item in label[1:-1].split(",")] if is_bare_list else []


def _bare(name: str) -> str:
    """Return a plain label without the list around it, as in `['rust']`."""
    items = _listed(label := plain_label(name))
    return plain_label(items[0]) if len(items) == 1 and label[0] == "[" else label


def _without_zeros(label: str) -> str:
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(label)) else label


def label_key(name: str) -> str:
    """Return what all spellings of one class share. A single letter keeps its case."""
    label = _without_zeros(_bare(name))
    return label if len(label) == 1 else label.lower()


def merged_spellings(counts: Mapping[str, int], verbatim: bool, source: object) -> dict[str, str]:
    """Return the new name of each label that needs one, given how many images each has."""
    groups = defaultdict(list)
    for name in counts:
        groups[plain_label(name) if verbatim else label_key(name)].append(name)
    letters = [key for key in groups if len(key) == 1 and key != key.lower()]
    if not verbatim and (pairs := [f"{k.lower()} and {k}" for k in letters if k.lower() in groups]):
        raise DiscretaError(
            f"{source}: labels of one letter differ in letter case alone: {first_few(pairs)}. "
            f"If they are different classes, {AS_THEY_ARE}; if not, spell them alike"
        )
    names: dict[str, str] = {}
    for key, spellings in groups.items():
        if len(spellings) > 1:
            names |= dict.fromkeys(spellings, key if verbatim else _commonest(spellings, counts))
        elif not verbatim and _bare(spellings[0]) != plain_label(spellings[0]):
            names[spellings[0]] = _bare(spellings[0])
    return names


def _commonest(spellings: Sequence[str], counts: Mapping[str, int]) -> str:
    totals: Counter[str] = Counter()
    for name in spellings:
        totals[_without_zeros(_bare(name))] += counts[name]
    return max(totals, key=lambda name: (totals[name], name))


def matching(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the index in `classes` of each name that is one of them, in any spelling."""
    exact = {name: i for i, name in enumerate(classes)}
    index = {name: exact.get(name, -1) for name in names}
    for key in (plain_label, label_key):
        if not (unknown := [name for name, i in index.items() if i < 0]):
            break
        keys = list(map(key, classes))
        uses = Counter(keys)
        unique = {spelt: i for i, spelt in enumerate(keys) if uses[spelt] == 1}
        index |= {name: unique.get(key(name), -1) for name in unknown}
    return {name: i for name, i in index.items() if i >= 0}


def several_in_one(names: Collection[str]) -> dict[str, list[str]]:
    """Return the labels that are lists of labels, each with its parts."""
    labels = {name: _bare(name) for name in names}
    keys = set(map(label_key, names))
    found = {name: parts for name, label in labels.items() if (parts := _parts(label, keys))}
    return found or _tags(labels, ",") or _tags(labels, " ")


def _split(label: str, marks: str) -> list[str]:
    return [part.strip() for part in re.split(f"[{marks}]", label) if part.strip()]


def _parts(label: str, keys: Collection[str]) -> list[str]:
    if label.isalnum():
        return []
    for parts in (_listed(label), _split(label, ";|")):
        if len(parts) > 1:
            return parts
    # Other marks occur within one label too, so each part must be a label by itself.
    words = label.split()[:_MOST_PARTS]
    halves = [[" ".join(words[:i]), " ".join(words[i:])] for i in range(1, len(words))]
    for parts in (_split(label, ",/+&"), _split(label, ", "), *halves):
        if len(parts) > 1 and all(label_key(part) in keys for part in parts):
            return parts
    return []


def _tags(labels: Mapping[str, str], mark: str) -> dict[str, list[str]]:
    """Find tags that never stand alone: more labels than tags, and one that adds to another."""
    parts = {name: _split(label, mark)[:_MOST_PARTS] for name, label in labels.items()}
    sets = set(map(frozenset, parts.values()))
    if len(sets) <= len(frozenset().union(*sets)):
        return {}
    found = {
        name: tags
        for name, tags in parts.items()
        if len(tags) > 1 and any(frozenset(tags) - {tag} in sets for tag in tags)
    }
    return found if 3 * len(found) >= len(sets) else {}


def several_labels(place: str, labels: Sequence[str]) -> DiscretaError:
    return DiscretaError(
        f"{place}: several labels ({first_few(labels)}), and an image can have only one class. "
        f"To make each combination a class, {AS_THEY_ARE}"
    )
