"""What the rows of one table say: each image's file, its label or captions, and its split."""

import re
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from discreta.data.folders import Folder, stem
from discreta.data.layouts.reader import Survey, Unused, splits_by_folder
from discreta.data.locating import locate, search
from discreta.data.spellings import label_key, plain_label, several_labels
from discreta.data.split_names import by_split, split_in
from discreta.data.tables import FILE_COLUMNS, Table, normal
from discreta.data.targets import CAPTIONS, LABELS, Target, Values
from discreta.errors import DiscretaError

_SPLIT_COLUMNS = ("set", "subset", "data_set", "dataset", "partition", "usage", "phase", "stage")
_SPLIT_FLAGS = {
    **dict.fromkeys(("is_valid", "is_val"), ("train", "validation")),
    **dict.fromkeys(("is_train", "is_training", "is_training_image"), ("test", "train")),
    "is_test": ("train", "test"),
}
_BOOKKEEPING = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}
_FLAGS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_PRESENCE = ("confidence", "present", "is_present", "presence", "label_present", "positive")
_ABSENCE = ("absent", "is_absent", "negative", "is_negative")
_NO = re.compile(r"-?0+([.,]0*)?(e[-+]?\d+)?|-1([.,]0*)?|false|no|absent", re.IGNORECASE)
_YES = re.compile(r"1([.,]0*)?(e[-+]?0+)?|true|yes", re.IGNORECASE)


def _is_roboflow(table: Table) -> bool:
    """Its columns are the file and the classes, which may be called "image" or "label" too."""
    return table.path.endswith("/_classes.csv")


def file_column(table: Table) -> str:
    own = table.column([("filename",)], "file name") if _is_roboflow(table) else None
    if column := own or table.column(FILE_COLUMNS, "file name"):
        return column
    raise table.lacks(FILE_COLUMNS, "file name")


def row_values(table: Table, target: Target) -> tuple[str, Iterable[Values]] | None:
    """Return the column that has the labels or captions, in words, and those of each row."""
    if _is_roboflow(table):
        classes = [name for name, cells in table.columns.items() if _FLAGS.keys() & set(cells)]
        return _one_hot(table, classes) if target is LABELS else None
    if column := table.column(target.columns, target.noun):
        return f"column '{column}'", map(target.clean, table.columns[column])
    if target is CAPTIONS or table.column(CAPTIONS.columns, "caption"):
        return None
    spare = {file_column(table), _split_column(table)}
    others = [c for c in table.columns if c not in spare and normal(c) not in _BOOKKEEPING]
    others = [c for c in others if normal(c) != "id"] or others
    if len(others) != 1:
        return _one_hot(table, others)
    # Competitions name the column after their subject. Labels repeat, and other facts do not.
    labels = list(map(LABELS.clean, table.columns[others[0]]))
    return (f"column '{others[0]}'", labels) if 1 < len(set(labels)) < len(labels) else None


def _one_hot(table: Table, columns: list[str]) -> tuple[str, list[Values]] | None:
    flags = [_flags(table.columns[column]) for column in columns]
    if not flags or not all(flags):
        return None
    names = [LABELS.clean(column)[0] for column in columns]
    rows = zip(*flags, strict=True)
    return "a column for each class", [
        tuple(name for name, flag in zip(names, row, strict=True) if flag) for row in rows
    ]


def _flags(cells: list[Any]) -> list[int]:
    """Return a column of noughts and ones as numbers, and any other as empty."""
    try:
        return [_FLAGS[str(cell or 0).lower()] for cell in cells]
    except KeyError:
        return []


def _split_column(table: Table) -> str | None:
    """Return the column `split`, or one of a like name that holds nothing but splits."""
    return table.column([("split",)], "split") or next(
        (
            column
            for column, cells in table.columns.items()
            if (normal(column) in _SPLIT_FLAGS and _flags(cells))
            or (normal(column) in _SPLIT_COLUMNS and all(map(split_in, set(map(str, cells)))))
        ),
        None,
    )


def row_splits(table: Table) -> list[str] | None:
    if (column := _split_column(table)) is None:
        return None
    cells = table.columns[column]
    if meanings := _SPLIT_FLAGS.get(normal(column)):
        return [meanings[flag] for flag in _flags(cells)]
    known = {text: split_in(text) or "" for text in set(map(str, cells))}
    for line, cell in zip(table.lines, cells, strict=True):
        if not known[str(cell)]:
            raise DiscretaError(
                f"{table.path}, line {line}: the split {cell!r} is not train, val or test"
            )
    return [known[str(cell)] for cell in cells]


def _absent(table: Table) -> list[bool]:
    """Return which rows say that the image lacks their label, as Open Images' `Confidence` does."""
    if not _is_roboflow(table) and table.column(LABELS.columns, "label"):
        for column, cells in table.columns.items():
            if normal(column) in (*_PRESENCE, *_ABSENCE):
                signs = _NO if normal(column) in _PRESENCE else _YES
                return [bool(signs.fullmatch(str(cell))) for cell in cells]
    return []


def _without_absent(table: Table, home: Folder, survey: Survey) -> Table:
    if not any(absent := _absent(table)):
        return table
    if all(absent):
        raise DiscretaError(f"{table.path}: every row says that its label is absent")
    why = "its row says that the label is absent"
    files = search(*_sought(table, home, row_splits(table)), home, table.path)
    used = {file for file, is_absent in zip(files, absent, strict=True) if not is_absent}
    dropped = survey.dropped[table.path] = []
    for line, file in compress(zip(table.lines, files, strict=True), absent):
        if file and file not in used:
            survey.reasons[file] = why
            used.add(file)
        else:
            dropped.append(Unused(f"{table.path}, line {line}", why))
    return table.rows([not is_absent for is_absent in absent])


def _sought(
    table: Table, home: Folder, splits: list[str] | None
) -> tuple[list[str], Sequence[str | None], list[str]]:
    """Return each row's name and a hint of its split, and the folders to look in first."""
    column = file_column(table)
    names = [str(cell) if isinstance(cell, str | int) else "" for cell in table.columns[column]]
    if "" in names:
        line = table.lines[names.index("")]
        raise DiscretaError(f"{table.path}, line {line}: no file name in '{column}'")
    folder, hint = Path(table.path).parent, split_in(stem(table.path))
    inside = (sub.name for sub in home.subfolders if sub not in home.mask_folders)
    alike = by_split(inside, home.path).get(hint or "")
    places = [folder, folder / (alike or stem(table.path)), folder / "images"]
    hints: Sequence[str | None] = splits or [hint for _ in names]
    return names, hints, list(map(str, places))


def read_rows(
    table: Table, home: Folder, survey: Survey
) -> tuple[str, dict[str, Values], dict[str, str] | None]:
    """Return a description, each file's values, and each file's split if a column gives it."""
    target = survey.target
    verbatim = survey.config.verbatim_labels
    if target is LABELS and not survey.config.legacy_layouts:
        table = _without_absent(table, home, survey)
    if (found := row_values(table, target)) is None:
        raise table.lacks(target.columns, target.noun)
    column, cells = found
    given = row_splits(table)
    files = locate(*_sought(table, home, given), home, table.path)
    key = plain_label if verbatim else label_key
    values: dict[str, Values] = {}
    further: dict[str, list[str]] = {}
    splits: dict[str, str] = {}
    for row, (file, cell) in enumerate(zip(files, cells, strict=True)):
        split = given[row] if given else "train"
        earlier = values.get(file, ())
        differs = target is LABELS and earlier and cell and key(earlier[0]) != key(cell[0])
        if differs or splits.setdefault(file, split) != split:
            raise DiscretaError(
                f"{table.path}, line {table.lines[row]}: {file} is listed before, with another "
                "label or split; an image cannot have several labels"
            )
        if target is LABELS and len(cell) > 1 and not verbatim:
            raise several_labels(f"{table.path}, line {table.lines[row]}", cell)
        if earlier and target is CAPTIONS:
            further.setdefault(file, []).extend(cell)
        values[file] = earlier or cell
    values |= {file: (*values[file], *texts) for file, texts in further.items()}
    if target is LABELS and not all(values.values()):
        where = splits if given else splits_by_folder(values, home.prefix, target)
        _refuse_empty_labels(table, column, [not values[f] and where[f] != "test" for f in files])
        survey.reasons.update({f: "its row has no label" for f in values if not values[f]})
        values = {file: label for file, label in values.items() if label}
    return f"{Path(table.path).name} ({column})", values, splits if given else None


def _refuse_empty_labels(table: Table, column: str, is_empty: list[bool]) -> None:
    """Labelling tools export the images that nobody has labelled yet. Elsewhere it is a slip."""
    is_export = "annotation_id" in table.columns or _is_roboflow(table)
    if any(is_empty) and (all(is_empty) or not is_export) and split_in(stem(table.path)) != "test":
        line = table.lines[is_empty.index(True)]
        raise DiscretaError(f"{table.path}, line {line}: the label is empty in {column}")
