"""Splits that files list, as Food-101's `meta/test.txt` and CUB's `train_test_split.txt` do.

Another layout gives the labels or captions, unless the lists have labels of their own.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from discreta.data.folders import Folder, stem
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.data.layouts.list_files import (
    LIST_SUFFIXES,
    Entry,
    Listing,
    family_of,
    list_files,
    read_lists,
    split_of,
)
from discreta.data.layouts.listings import candidates
from discreta.data.layouts.reader import Reading, Survey, gather
from discreta.data.split_names import split_in
from discreta.data.tables import TABLE_SUFFIXES
from discreta.data.targets import CAPTIONS, LABELS
from discreta.errors import DiscretaError, first_few


def with_lists(folder: Folder, survey: Survey, given: str | None = None) -> Reading | None:
    """Read a folder, and divide it as its lists say. With one `given`, others do not count."""
    files = [] if survey.config.legacy_layouts else list_files(folder, survey)
    if not files:
        return None if given else survey.read(folder)
    texts = (file for file in files if file.lower().endswith(LIST_SUFFIXES))
    survey.reasons.update(dict.fromkeys(texts, "the splits do not come from it"))
    files = [file for file in files if not given or family_of(file) == family_of(given)]
    reading = None
    failure = None
    try:
        reading = survey.read(folder)
    except DiscretaError as error:  # lists may settle what the folders alone leave in doubt
        if survey.target is CAPTIONS or candidates(folder):
            raise
        failure = error
    if reading is None and survey.target is CAPTIONS:
        return None
    sources = set(reading.sources if reading else ())
    if any(split_in(stem(source)) for source in sources if source.endswith(TABLE_SUFFIXES)):
        files = [file for file in files if not file.lower().endswith(TABLE_SUFFIXES)]
    if reading and len(reading.splits) > 1:  # then lists can only add a split
        files = [file for file in files if split_of(file) not in (*reading.splits, None)]
    lists = read_lists([file for file in files if file not in sources], folder, survey)
    if given and not lists:
        raise DiscretaError(f"{given}: it names no image under {folder.path}")
    found = _divided(folder, reading, lists, survey) if lists else reading
    if found is None and failure:
        raise failure
    return found


def _divided(
    folder: Folder, reading: Reading | None, lists: list[Listing], survey: Survey
) -> Reading | None:
    is_settled = reading and (reading.sources or len(reading.splits) > 1)
    if survey.target is LABELS and not is_settled and any(own.has_training for own in lists):
        home = _common_folder(folder, [file for own in lists for file in own.entries])
        if not home.image_folders:  # then only the lists can give labels
            lists = [own for own in lists if own.has_labels] or lists
        if lists[0].has_labels:
            return _with_own_labels(folder, _chosen(lists, folder, survey, by_label=True), survey)
        if home is not folder:
            reading = survey.read(home) or reading
    train = reading.splits.get("train") if reading else None
    if reading is None or train is None or type(train.images) is not FileImages:  # as in shards
        return reading
    return _moved(reading, _chosen(lists, folder, survey, by_label=False), folder.path, survey)


def _common_folder(folder: Folder, files: Sequence[str]) -> Folder:
    common = os.path.commonpath({file.rpartition(os.sep)[0] for file in files})
    return next(sub for sub in folder.tree() if sub.path == common)


def _chosen(lists: list[Listing], folder: Folder, survey: Survey, by_label: bool) -> Listing:
    """Join the sets of lists that name different images. Others must say the same as the first."""
    chosen = Listing([], {}, [])
    for own in lists:
        shared = own.entries.keys() & chosen.entries.keys()
        pairs = ((own.entries[file], chosen.entries[file]) for file in shared)
        is_rival = by_label and own.has_labels
        if any(a.split != b.split or (is_rival and a.label != b.label) for a, b in pairs):
            names = [file.removeprefix(folder.prefix) for file in (chosen.files[0], own.files[0])]
            raise DiscretaError(
                f"{folder.path}: {first_few(names)} give the same images different splits or "
                "labels; give the path of the right one"
            )
        if not shared and (own.has_labels or not by_label):
            chosen.files.extend(own.files)
            chosen.entries.update(own.entries)
            chosen.missing.extend(own.missing)
    return chosen


def _layout(listing: Listing) -> str:
    return f"lists of splits ({first_few([Path(file).name for file in listing.files], 3)})"


def _with_own_labels(folder: Folder, listing: Listing, survey: Survey) -> Reading:
    """Read lines such as `cat/1.jpg 0`. Where each number is one folder's, it takes that name."""
    training = {
        (e.label, _folder_name(f)) for f, e in listing.entries.items() if e.split == "train"
    }
    names = dict(training)
    if not len(training) == len(names) == len(set(names.values())):
        names = {}
    classes = set(names.values())
    survey.numbered.update(classes)
    values = {}
    for file, (_, label) in listing.entries.items():
        if label or _folder_name(file) in classes:
            values[file] = LABELS.clean(names.get(label, label) or _folder_name(file))
    splits = {file: entry.split for file, entry in listing.entries.items()}
    survey.reasons[folder.path] = "no list gives it a label"
    for sub in folder.image_folders:
        survey.reasons.pop(sub.path, None)
    found = gather(values, splits, folder.path, LABELS, listing.files[0])
    return Reading(_layout(listing), found, listing.files, listing.missing)


def _folder_name(file: str) -> str:
    """Return the name of a file's folder, with its parent's under an initial: `a/abbey/indoor`."""
    *_, initial, parent, name, _ = ["", "", *file.split("/")]
    return f"{parent} {name}" if len(initial) == 1 and parent.startswith(initial) else name


def _moved(reading: Reading, listing: Listing, root: str, survey: Survey) -> Reading:
    """Move training images to their splits. Without a list of those that train, the rest do."""
    train = reading.splits["train"]
    rest = None if listing.has_training else Entry("train", "")
    rows: dict[str, list[int]] = {}
    for row, file in enumerate(train.images.paths()):
        entry = listing.entries.get(file, rest)
        if entry and (entry.split == "train" or entry.split not in reading.splits):
            rows.setdefault(entry.split, []).append(row)
        else:
            survey.reasons[file] = "no list of training images names it"
    if len(rows.get("train", ())) == len(train) or not rows:
        return reading
    others = {k: v for k, v in reading.splits.items() if k != "train"}
    return Reading(
        f"{reading.layout}, with {_layout(listing)}",
        {**others, **{split: _part(train, own, root) for split, own in rows.items()}},
        [*reading.sources, *listing.files],
        [*reading.dropped, *listing.missing],
    )


def _part(split: Any, rows: list[int], root: str) -> Any:
    """Return some images as a collection of their own, which is what readers give."""
    images = FileImages(root, map(split.images.path, rows))
    if isinstance(split, Labelled):
        return Labelled.from_names(images, [split.classes[i] for i in split.labels[rows]])
    return CAPTIONS.combine(images, [split.captions[row] for row in rows])
