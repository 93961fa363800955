"""A data set in words: briefly before training, and in full for `inspect`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from discreta.console import note, table_lines
from discreta.data.captioned import Captioned, caption_for
from discreta.data.dataset import DataSet
from discreta.data.depth import describe
from discreta.data.images import FileImages
from discreta.data.ranging import extents
from discreta.errors import first_few

_CLASSES_SHOWN = 40
_CAPTIONS_SHOWN = 5
_IMAGES_MEASURED = 4


def briefly(data: DataSet) -> str:
    lines = [f"{data.path}: {data.layout}; {_sizes(data)}"]
    if data.is_labelled:
        lines.append(f"classes: {first_few(list(class_counts(data)), 8)}")
    if data.merged:
        lines.append(f"merged: {first_few(list(_merged(data)), 3)}")
    lines += (f"left out: {line}" for line in _unused(data, 2))
    return "\n".join(lines)


def in_full(data: DataSet, template: str | None) -> str:
    """`template` makes the captions of labelled images, for a model that needs captions."""
    lines = [f"path:    {data.path}", f"layout:  {data.layout}", f"images:  {_sizes(data)}"]
    if "validation" not in data.splits:
        lines.append("         training carves a validation split from the training images")
    if found := extents(data.splits.values(), _IMAGES_MEASURED):
        span = describe((min(e.least for e in found), max(e.most for e in found)))
        lines.append(f"depth:   more than 8 bits; the values in {len(found)} images span {span}")
    if data.is_labelled:
        lines += ["", *_class_table(data)]
    if data.merged:
        lines += ["", "merged, as they differ only in letter case or spelling:"]
        lines += (f"  {line}" for line in islice(_merged(data), _CLASSES_SHOWN))
    if template or not data.is_labelled:
        lines += ["", *_some_captions(data, template)]
    unused = [f"  {line}" for line in _unused(data, 5)]
    return "\n".join([*lines, "", "left out:" if unused else "left out: nothing", *unused])


def class_counts(data: DataSet) -> dict[str, dict[str, int]]:
    """Return how many images each class has in each split."""
    counts: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(data.splits, 0))
    for name, split in data.splits.items():
        for label, count in sorted(Counter(split.labels.tolist()).items()):
            counts[split.classes[label]][name] = count
    return counts


def _merged(data: DataSet) -> Iterator[str]:
    for name, spellings in data.merged.items():
        yield f"{name} (also spelt {' and '.join(map(repr, spellings))})"


def _sizes(data: DataSet) -> str:
    return ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())


def _short(data: DataSet, path: str) -> str:
    return path.removeprefix(f"{data.path if data.path.is_dir() else data.path.parent}/")


def _class_table(data: DataSet) -> Iterator[str]:
    counts = class_counts(data)
    shown = list(counts)[:_CLASSES_SHOWN]
    rows = [[f"  {name}", *(f"{n:,}" for n in counts[name].values())] for name in shown]
    yield from table_lines([f"{len(counts):,} classes", *data.splits], rows)
    if len(counts) > len(shown):
        yield f"  and {len(counts) - len(shown):,} more, which --json lists"


def _some_captions(data: DataSet, template: str | None) -> Iterator[str]:
    split = data.splits["train"]
    if not isinstance(split, Captioned):
        yield "some captions, from the labels and data.caption_template:"
        yield from (f"  {caption_for(c, str(template))}" for c in split.classes[:_CAPTIONS_SHOWN])
        return
    assert isinstance(split.images, FileImages)
    yield "some captions:"
    for i in range(0, len(split), -(-len(split) // _CAPTIONS_SHOWN)):
        first, *others = split.captions[i]
        more = f" (and {len(others)} more)" if others else ""
        text = first if len(first) <= 100 else f"{first[:99]}…"
        yield f"  {_short(data, split.images.path(i))}: {text}{more}"


def _unused(data: DataSet, examples: int) -> Iterator[str]:
    by_reason = defaultdict(list)
    for path, reason in data.unused:
        by_reason[reason].append(path)
    for reason, paths in by_reason.items():
        names = [_short(data, path) for path in paths[:examples]] + paths[examples:]
        count = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
        yield f"{count} ({reason}): {first_few(names, examples)}"


def announced(data: DataSet) -> dict[str, Any]:
    """Say briefly how the data was read, and return its splits."""
    note(briefly(data))
    return data.splits
