"""Tables that name an image in each row, as spreadsheets and scripts save them."""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from discreta.data.folders import by_split, subfolders
from discreta.errors import DiscretaError, first_few
from discreta.files import read_text

FILE_COLUMNS = (
    *("file_name", "file", "path", "filename", "file_path", "filepath"),
    *("image", "image_path", "image_name", "image_file", "img"),
)
TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class Table:
    """Rows by their line number. Column names are in lower case, with `_` for spaces."""

    path: Path
    columns: list[str]
    rows: dict[int, dict[str, Any]]

    def column(self, names: Sequence[str], role: str) -> str:
        """Return the one column that has one of `names`."""
        found = [column for column in self.columns if column in names]
        if len(found) > 1:
            raise DiscretaError(
                f"{self.path}: columns {' and '.join(found)} could each be the {role}; rename one"
            )
        if not found:
            raise DiscretaError(
                f"{self.path}: no {role} column; name one {' or '.join(names[:3])}. "
                f"The columns are: {', '.join(self.columns)}"
            )
        return found[0]

    def files(self) -> list[str]:
        """Return the image that each row names."""
        column = self.column(FILE_COLUMNS, "file name")
        for line, row in self.rows.items():
            if not row.get(column) or not isinstance(row[column], str):
                raise DiscretaError(f"{self.path}, line {line}: no file name in '{column}'")
        folder = self.path.parent
        named_alike = by_split(subfolders(folder)).get(next(iter(by_split([self.path])), ""))
        places = [folder, named_alike or folder / self.path.stem, folder / "images"]
        return locate([row[column] for row in self.rows.values()], places, self.path)


def locate(names: Sequence[str], places: Sequence[Path], source: Path) -> list[str]:
    """Return the files that `source` lists, in the first of `places` that holds any of them."""
    names = [name.strip().replace("\\", "/") for name in names]

    def find(place: Path, name: str) -> str | None:
        # macOS spells accents in file names differently from a typed table.
        for form in (name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))):
            if os.path.isfile(path := os.path.normpath(place / form)):  # noqa: PTH113
                return path
        return None

    place = next((p for p in places if any(find(p, name) for name in names[:100])), places[0])
    found = [find(place, name) for name in names]
    if missing := [name for name, path in zip(names, found, strict=True) if path is None]:
        raise DiscretaError(
            f"{source}: {len(missing):,} of its images are not in {place}: {first_few(missing)}"
        )
    return [path for path in found if path]


def read_table(path: Path) -> Table:
    table = _read_jsonl(path) if path.suffix.lower() == ".jsonl" else _read_csv(path)
    if not table.rows:
        raise DiscretaError(f"{path}: the table has no rows")
    return table


def _normalise(names: Iterable[str]) -> list[str]:
    return ["_".join(name.lower().replace("-", " ").split()) for name in names]


def _read_csv(path: Path) -> Table:
    text = read_text(path)
    lines = text.split("\n", 20)[:20]
    # The header is the first line that, split at one of the delimiters, has a file column.
    headers = (
        (number, delimiter)
        for number, line in enumerate(lines)
        for delimiter in ",;\t|"
        if len(cells := next(csv.reader([line[:10_000]], delimiter=delimiter), [])) > 1
        and set(_normalise(cells)) & set(FILE_COLUMNS)
    )
    skipped, delimiter = next(headers, (None, ""))
    if skipped is None:
        raise DiscretaError(
            f"{path}: no header that names a file_name, file or path column and another; "
            f"the first line is {lines[0][:200]!r}"
        )
    body = io.StringIO(text.split("\n", skipped)[-1])
    # Strict, so that an open quote is an error and does not swallow the rows after it.
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    try:
        columns = _normalise(next(reader))
        width = max(i for i, column in enumerate(columns) if column) + 1
        for record in reader:
            cells, line = [cell.strip() for cell in record], skipped + reader.line_num
            if any(cells[width:]):
                raise DiscretaError(
                    f"{path}, line {line}: more cells than the header has; "
                    f"put quotes around text that contains {delimiter!r}"
                )
            if any(cells) and _normalise(cells) != columns:
                rows[line] = dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise DiscretaError(
            f"{path}, line {skipped + reader.line_num}: {error}; check the quotes up to here"
        ) from error
    return Table(path, [column for column in columns if column], rows)


def _read_jsonl(path: Path) -> Table:
    rows = {}
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DiscretaError(f"{path}, line {line}: not valid JSON: {error}") from error
        if not isinstance(row, Mapping):
            raise DiscretaError(f"{path}, line {line}: expected one JSON object on each line")
        rows[line] = dict(zip(_normalise(row), row.values(), strict=True))
    return Table(path, list(dict.fromkeys(key for row in rows.values() for key in row)), rows)
