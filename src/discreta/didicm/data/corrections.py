"""A user's decisions on labels, from a CSV file. They change the splits, and never the files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from discreta.console import note
from discreta.data.images import Images
from discreta.data.labelled import Labelled
from discreta.data.spellings import matching
from discreta.data.tables import read_table
from discreta.didicm.data.image_paths import ImagePaths
from discreta.errors import DiscretaError, first_few
from discreta.files import existing

DROP = "(drop)"
COLUMNS = ("path", "split", "label", "suggested", "score", "correct_label")
"""Of the files that we write. Only the first and the last are needed."""
_FORMULA_GUARDS = ("'=", "'+", "'-", "'@")


class Decision(NamedTuple):
    path: str
    """Within the data."""
    split: str
    label: str
    correct_label: str
    """The `label` again, another class, or `DROP`."""


@dataclass(frozen=True)
class Corrections:
    decided: Sequence[tuple[Images, Mapping[int, Decision]]] = field(default_factory=list)
    """For each collection of images, the decisions by row."""

    @classmethod
    def read(cls, file: str, splits: Mapping[str, Labelled], source: str | None) -> Self:
        """Match each row of the `file` to an image of the data at `source`, and to a class."""
        rows = _rows(file)
        paths = ImagePaths(splits, source)
        found = paths.find([row.path for row in rows])
        if lost := [f"{row.path!r} (line {row.line})" for row in rows if not found[row.path]]:
            raise DiscretaError(
                f"{file}: no image of {source or 'the data'} matches {first_few(lost)}. "
                "Correct or delete those rows"
            )
        names = splits.get("train", next(iter(splits.values()))).classes
        labels = {
            (row.label, splits[image.split].target(image.place))
            for row in rows
            for image in found[row.path]
        }
        classes = _Classes(names, {row.correct_label for row in rows}, labels)
        spelt = {
            name: names[i] for name, i in matching({label for _, label in labels}, names).items()
        }
        decided: dict[str, dict[int, Decision]] = {name: {} for name in splits}
        for row in rows:
            where = f"{file}, line {row.line}"
            if len(several := sorted({image.name for image in found[row.path]})) > 1:
                raise DiscretaError(
                    f"{where}: {row.path!r} could be {first_few(several)}; give its folders too"
                )
            for image in found[row.path] if row.correct_label else ():
                data = splits[image.split]
                label = spelt.get(given := data.target(image.place), given)
                correct = classes.named(row.correct_label, where)
                decision = Decision(image.name, image.split, label, correct)
                first = decided[image.split].setdefault(int(data.rows[image.place]), decision)
                if first != decision:
                    raise DiscretaError(
                        f"{where}: {row.path!r} is {correct!r} here, and "
                        f"{first.correct_label!r} in an earlier row; delete one of the two"
                    )
        return cls([(splits[name].images, own) for name, own in decided.items()])

    @property
    def decisions(self) -> list[Decision]:
        return [decision for _, own in self.decided for decision in own.values()]

    def applied_to(self, data: Labelled) -> Labelled:
        """Return the split with its corrected labels. A class that loses all its images is gone."""
        decisions = self._by_index(data)
        index = {name: i for i, name in enumerate(data.classes)}
        labels = data.labels.copy()
        for i, decision in decisions.items():
            name = decision.correct_label
            if name != decision.label:
                labels[i] = -1 if name == DROP else index.setdefault(name, len(index))
        remains = np.ones(len(index), bool)
        remains[np.setdiff1d(data.labels, labels)] = False
        renumbered = (np.cumsum(remains, dtype=np.int32) - 1)[labels]
        classes = [name for name, i in index.items() if remains[i]]
        return Labelled(data.images, data.rows, renumbered, classes).subset(labels >= 0)

    def earlier_labels(self, data: Labelled) -> np.ndarray:
        """Return the label that each image had before its decision, or -1 if it has none."""
        decisions = self._by_index(data)
        index = matching({decision.label for decision in decisions.values()}, data.classes)
        earlier = np.full(len(data), -1)
        for i, decision in decisions.items():
            earlier[i] = index.get(decision.label, data.labels[i])
        return earlier

    def _by_index(self, data: Labelled) -> dict[int, Decision]:
        by_row = {
            row: decision
            for images, own in self.decided
            if images is data.images
            for row, decision in own.items()
        }
        places = np.flatnonzero(np.isin(data.rows, list(by_row))).tolist()
        return {i: by_row[int(data.rows[i])] for i in places}


def corrected(
    splits: Mapping[str, Labelled], file: str | None, source: str | None
) -> tuple[dict[str, Labelled], Corrections]:
    """Return the splits of the data at `source` after the decisions in `file`, and those."""
    if file is None:
        return dict(splits), Corrections()
    corrections = Corrections.read(file, splits, source)
    applied = {name: corrections.applied_to(data) for name, data in splits.items()}
    if "train" in applied and not applied["train"]:
        raise DiscretaError(f"{file}: it drops every training image")
    note(f"corrections: {tally(corrections.decisions)}")
    return {name: data for name, data in applied.items() if data}, corrections


def tally(decisions: Sequence[Decision]) -> str:
    dropped = sum(decision.correct_label == DROP for decision in decisions)
    kept = sum(decision.correct_label == decision.label for decision in decisions)
    return f"{kept:,} confirmed, {len(decisions) - kept - dropped:,} changed, {dropped:,} dropped"


class _Row(NamedTuple):
    line: int
    path: str
    label: str
    correct_label: str


def _rows(file: str) -> list[_Row]:
    table = read_table(str(existing(file)), [("path",)], may_be_empty=True)
    columns = {}
    for role in ("path", "label", "correct_label"):
        name = table.column([(role,)], role)
        if name is None and role != "label":
            raise DiscretaError(
                f"{file}: no {role} column; corrections need path and correct_label. "
                f"The columns are: {', '.join(table.columns)}"
            )
        cells = table.columns[name] if name else [None] * len(table.lines)
        columns[role] = ["" if cell is None else str(cell) for cell in cells]
    columns["path"] = list(map(_unguarded, columns["path"]))
    return list(map(_Row, table.lines, *columns.values()))


def _unguarded(cell: str) -> str:
    """Take off the apostrophe that keeps a spreadsheet from seeing a formula."""
    return cell[1:] if cell.startswith(_FORMULA_GUARDS) else cell


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


class _Classes:
    """Finds the class that a cell means, even after a spreadsheet has made `1` of `01`."""

    def __init__(self, names: list[str], cells: set[str], labels: set[tuple[str, str]]) -> None:
        """`labels` are the cells of the column `label`, each with what the data says there."""
        self._names = names
        self._has_lost_digits = any(
            _unguarded(cell) != label and _number(cell) == _number(label) is not None
            for cell, label in labels
        )
        self._index = matching(cells | set(map(_unguarded, cells)), names)
        self._by_number: dict[float | None, list[str]] = {}
        for name in names:
            self._by_number.setdefault(_number(name), []).append(name)
        self._by_number.pop(None, None)

    def named(self, cell: str, where: str) -> str:
        """Return the class, or `DROP`."""
        if cell.lower() == DROP:
            return DROP
        alike = self._by_number.get(_number(_unguarded(cell)), [])
        if len(alike) > 1 and self._has_lost_digits:
            raise DiscretaError(
                f"{where}: a spreadsheet has rewritten the numbers, so {cell!r} could be the class "
                f"{' or '.join(alike)}; open the file with its columns as text"
            )
        for spelling in (cell, _unguarded(cell)):
            if spelling in self._index:
                return self._names[self._index[spelling]]
        if len(alike) == 1:
            return alike[0]
        raise DiscretaError(
            f"{where}: correct_label is {cell!r}, which is no class. Give {DROP}, nothing, or one "
            f"of {first_few([repr(name) for name in self._names], 8)}"
        )
