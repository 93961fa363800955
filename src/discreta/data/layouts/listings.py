"""Layouts in which tables list the images, and how the right table is told from others."""

import re
from pathlib import Path

from discreta.data.folders import Folder, stem
from discreta.data.layouts.reader import Reading, Survey, gather, joined, splits_by_folder
from discreta.data.layouts.rows import read_rows, row_values
from discreta.data.spellings import plain_label
from discreta.data.split_names import by_split, is_generic, is_usual, split_in, splits_among
from discreta.data.tables import CSV_SUFFIXES, TABLE_SUFFIXES
from discreta.data.targets import CAPTIONS, LABELS, Values
from discreta.errors import DiscretaError, first_few

_LABEL_TABLES = ("labels", "metadata", "annotations")
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_ANSWERS = re.compile("submission|prediction", re.IGNORECASE)


def from_table(path: str, home: Folder, survey: Survey, is_one_split: bool = False) -> Reading:
    """Read one table. Unless it has a split column, the folders of its files give the splits."""
    layout, values, splits = read_rows(survey.table(path), home, survey)
    if survey.target is CAPTIONS and _is_metadata(path):  # which speaks for its whole folder
        values = {**dict.fromkeys(home.all_images(), ()), **values}
        splits = splits and {**dict.fromkeys(values, "train"), **splits}
    if is_one_split and not values:
        return Reading(layout, {})
    if is_one_split:
        splits = splits or dict.fromkeys(values, "train")
    splits = splits or splits_by_folder(values, home.prefix, survey.target)
    survey.reasons[home.path] = f"no table gives it a {survey.target.noun}"
    root = str(Path(path).parent)
    return Reading(layout, gather(values, splits, root, survey.target, path), [path])


def candidates(folder: Folder) -> list[str]:
    """Return the tables in a folder, or in one such as `annotations/`, that may describe it."""
    places = [folder, *(f for f in folder.subfolders if is_generic(f.name) and not f.has_images)]
    tables = (table for place in places for table in place.files(TABLE_SUFFIXES))
    return [table for table in tables if not _ANSWERS.search(stem(table))]


def has_values(path: str, survey: Survey) -> bool:
    """Whether a table has the labels or captions. If not, the survey learns why."""
    try:
        if row_values(survey.table(path), survey.target):
            return True
        survey.reasons[path] = f"it has no {survey.target.noun} column"
    except DiscretaError as error:
        survey.reasons[path] = str(error).removeprefix(path).lstrip(":, ")
    return False


def the_one(tables: list[str], folder: Folder, survey: Survey) -> str | None:
    if len(tables) > 1:
        raise DiscretaError(
            f"{folder.path}: {first_few([Path(table).name for table in tables])} could each hold "
            f"the {survey.target.noun}s; give the path of the right one"
        )
    return tables[0] if tables else None


def _by_split(tables: list[str], folder: Folder, survey: Survey) -> Reading | None:
    """Read a table for each split, if these are named so. A test table may lack the labels."""
    paths = {stem(table): table for table in reversed(tables)}
    named = {split: paths[name] for split, name in by_split(paths, folder.path).items()}
    if "train" not in named or not has_values(named["train"], survey):
        return None
    if "test" in named and not row_values(survey.table(named["test"]), survey.target):
        del named["test"]
    if len(named) == 1:
        return from_table(named["train"], folder, survey)
    parts = [(k, from_table(v, folder, survey, is_one_split=True)) for k, v in named.items()]
    return joined(f"a table for each split, such as {parts[0][1].layout}", parts, folder.path)


def split_tables(folder: Folder, survey: Survey) -> Reading | None:
    """`train.csv`, `val.csv` and `test.csv`."""
    if survey.target is CAPTIONS:
        return _by_split(candidates(folder), folder, survey)
    tables = folder.files(CSV_SUFFIXES)
    has_train = any(is_usual(stem(table)) and split_in(stem(table)) == "train" for table in tables)
    return _by_split(tables, folder, survey) if has_train else None


def table_of_split(folder: Folder, split: str, survey: Survey) -> Reading | None:
    """The table beside a split's folder, such as `val.csv` for a flat `val/`."""
    named = [table for table in candidates(folder) if split_in(stem(table)) == split]
    table = the_one([table for table in named if has_values(table, survey)], folder, survey)
    return from_table(table, folder, survey, is_one_split=True) if table else None


def label_table(folder: Folder, survey: Survey) -> Reading | None:
    """`labels.csv`, or a table of any name where there are no folders that could be classes."""
    named = [table for table in folder.files(CSV_SUFFIXES) if stem(table).lower() in _LABEL_TABLES]
    named = [table for table in named if not _is_metadata(table) or has_values(table, survey)]
    if table := the_one(named, folder, survey):
        return from_table(table, folder, survey)
    if len(folder.image_folders) > 1:
        return None
    return _any_table(folder, survey)


def _any_table(folder: Folder, survey: Survey) -> Reading | None:
    tables = [table for table in candidates(folder) if has_values(table, survey)]
    if len(tables) > 1 and (reading := _by_split(tables, folder, survey)):
        return reading
    table = the_one(tables, folder, survey)
    return from_table(table, folder, survey) if table else None


def table_beside_folders(folder: Folder, survey: Survey) -> Reading | None:
    """A table of any name, where the folders are splits or batches, and so no classes."""
    names = [sub.name for sub in folder.image_folders]
    splits = splits_among(names)
    if len(set(splits.values())) > 1 or all(name in splits or is_generic(name) for name in names):
        return _any_table(folder, survey)
    try:
        reading = _any_table(folder, survey)
    except DiscretaError as error:  # beside class folders, a table need not be about them
        for table in candidates(folder):
            survey.reasons.setdefault(table, str(error).removeprefix(table).lstrip(":, "))
        return None
    is_named = reading and survey.table(reading.sources[0]).column(LABELS.columns, "label")
    return reading if reading and is_named and _cuts_across(reading, folder) else None


def _cuts_across(reading: Reading, folder: Folder) -> bool:
    """Whether the labels are neither the folders' names, nor a grouping or a division of them."""
    pairs = {
        (split.images.path(row).removeprefix(folder.prefix).partition("/")[0], split.classes[label])
        for split in reading.splits.values()
        for row, label in zip(split.rows.tolist(), split.labels.tolist(), strict=True)
    }
    folders, labels = (
        {plain_label(name).lower() for name in side} for side in zip(*pairs, strict=True)
    )
    return not folders & labels and len(pairs) > max(len(folders), len(labels))


def _is_metadata(path: str) -> bool:
    return Path(path).name.lower() in _METADATA


def _caption_metadata(folder: Folder, survey: Survey) -> str | None:
    """Return the folder's metadata file, unless it has labels in place of captions."""
    tables = [table for table in folder.files(_METADATA) if _is_metadata(table)]
    table = the_one(tables, folder, survey)
    if table is None or row_values(survey.table(table), CAPTIONS):
        return table
    return None if survey.table(table).column(LABELS.columns, "label") else table


def metadata_at_top(folder: Folder, survey: Survey) -> Reading | None:
    """`metadata.jsonl` or `metadata.csv`, as the hub's image folders have."""
    table = _caption_metadata(folder, survey)
    return _with_metadata(folder, survey) if table else None


def metadata_in_subfolders(folder: Folder, survey: Survey) -> Reading | None:
    tables = filter(_is_metadata, folder.all_files(_METADATA))
    return _with_metadata(folder, survey) if any(has_values(t, survey) for t in tables) else None


def _with_metadata(folder: Folder, survey: Survey) -> Reading:
    """Read each metadata file that is needed, from the top down. Each image must be in one."""
    values: dict[str, Values] = dict.fromkeys(folder.all_images(), ())
    given: dict[str, str] = {}
    layouts = {}
    for sub in folder.tree():
        is_needed = sub is folder or not all(map(values.get, sub.all_images()))
        if is_needed and (table := _caption_metadata(sub, survey)):
            layouts[table], found, splits = read_rows(survey.table(table), sub, survey)
            values |= {file: texts for file, texts in found.items() if not values.get(file)}
            given |= splits or {}
    first, *others = layouts
    splits = splits_by_folder(values, folder.prefix, CAPTIONS) | given
    layout = layouts[first] + (f" in {len(layouts):,} folders" if others else "")
    source = folder.path if others else first
    return Reading(layout, gather(values, splits, folder.path, CAPTIONS, source), list(layouts))
