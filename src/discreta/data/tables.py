"""Tables that name an image in each row, as spreadsheets and scripts save them."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

from discreta.errors import DiscretaError, first_line
from discreta.files import parse_json, read_text

Names = Sequence[tuple[str, ...]]
"""The names of a column, in tiers. A later tier counts only where the earlier ones are absent."""

FILE_COLUMNS: Names = [
    (
        *("file_name", "file", "path", "filename", "file_path", "filepath"),
        *("image", "image_path", "image_name", "image_file", "img"),
    ),
    (
        *("filepaths", "filenames", "files", "images"),
        *("fname", "image_filename", "img_path", "img_name"),
    ),
    ("image_id", "img_id", "file_id", "id_code", "image_url", "photo", "picture"),
    ("id",),
    ("name",),
]
MAX_CAPTION = 100_000  # characters; just below what `csv` reads in one cell
CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*CSV_SUFFIXES, ".jsonl", ".parquet", "annotations.txt")


@dataclass(frozen=True)
class Table:
    """Cells by the name of their column, as the file spells it."""

    path: str
    columns: dict[str, list[Any]]
    lines: list[int]
    """Where each row is in the file."""

    def column(self, names: Names, role: str) -> str | None:
        return find_column(list(self.columns), names, role, self.path)

    def lacks(self, names: Names, role: str) -> DiscretaError:
        return no_column(list(self.columns), names, role, self.path)

    def rows(self, kept: Sequence[bool]) -> "Table":
        columns = {name: list(compress(cells, kept)) for name, cells in self.columns.items()}
        return Table(self.path, columns, list(compress(self.lines, kept)))


def normal(column: str) -> str:
    """Return a column's name in lower case, with `_` for spaces."""
    return "_".join(column.lower().replace("-", " ").split())


def find_column(columns: Sequence[str], names: Names, role: str, source: str) -> str | None:
    for tier, spellings in enumerate(names):
        spellings += tuple(name.replace("_", "") for name in spellings if tier)  # as in ImageId
        found = [column for column in columns if normal(column) in spellings]
        if len(found) > 1:
            raise DiscretaError(
                f"{source}: columns {' and '.join(found)} could each be the {role}; rename one"
            )
        if found:
            return found[0]
    return None


def no_column(columns: Sequence[str], names: Names, role: str, source: str) -> DiscretaError:
    return DiscretaError(
        f"{source}: no {role} column; name one {' or '.join(names[0][:3])}. "
        f"The columns are: {', '.join(columns)}"
    )


def read_table(path: str, key: Names = FILE_COLUMNS, may_be_empty: bool = False) -> Table:
    """Return a table. A CSV file's header is the first line that has a `key` column."""
    readers = {".jsonl": _read_jsonl, ".parquet": _read_parquet, ".txt": _read_annotations}
    table = readers.get(Path(path).suffix.lower(), partial(_read_csv, key=key))(path)
    if not (table.lines or may_be_empty):
        raise DiscretaError(f"{path}: the table has no rows")
    return table


def _header(lines: list[str], path: str, key: Names) -> tuple[int, str]:
    """Return the first line that, split at some delimiter, has a key column; and the delimiter."""
    for names in (key[:1], key):
        known = {name.replace("_", "") for tier in names for name in tier}
        for number, line in enumerate(lines):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line[:100_000]], delimiter=delimiter), [])
                if len(cells) > 1 and known & {normal(cell).replace("_", "") for cell in cells}:
                    return number, delimiter
    if normal(lines[0]).replace("_", "") in known:  # a list of test images, without labels
        return 0, ","
    raise DiscretaError(
        f"{path}: no header that names a {' or '.join(key[0][:3])} column and another; "
        f"the first line is {lines[0][:200]!r}"
    )


def _read_csv(path: str, key: Names) -> Table:
    text = read_text(path)
    skipped, delimiter = _header(text.split("\n", 20)[:20], path, key)
    body = io.StringIO(text.split("\n", skipped)[-1])
    # Strict, so that an open quote is an error and does not swallow the rows after it.
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, lines = [], []
    try:
        header = [cell.strip() for cell in next(reader)]
        width = max(i for i, name in enumerate(header) if name) + 1
        lowered = [name.lower() for name in header[:width]]
        for record in reader:
            cells, line = list(map(str.strip, record)), skipped + reader.line_num
            if any(cells[width:]):
                raise DiscretaError(
                    f"{path}, line {line}: more cells than the header has; "
                    f"put quotes around text that contains {delimiter!r}"
                )
            if any(cells) and list(map(str.lower, cells[:width])) != lowered:
                rows.append(cells + [""] * (width - len(cells)))
                lines.append(line)
    except csv.Error as error:
        problem = f"{error};"
        if "field larger" in problem:
            problem = (
                f"a cell is longer than the limit of {MAX_CAPTION:,} characters; shorten it, or"
            )
        raise DiscretaError(
            f"{path}, line {skipped + reader.line_num}: {problem} check the quotes up to here"
        ) from error
    columns: dict[str, list[Any]] = {}
    for i, name in enumerate(header):
        while name in columns:  # both stay, so that neither silently stands for the other
            name += " "
        if name:
            columns[name] = [row[i] for row in rows]
    return Table(path, columns, lines)


def _of_records(path: str, records: Iterable[tuple[int, Mapping[str, Any]]]) -> Table:
    rows = dict(records)
    names = dict.fromkeys(chain.from_iterable(rows.values()))
    return Table(path, {n: [row.get(n) for row in rows.values()] for n in names}, list(rows))


def _read_jsonl(path: str) -> Table:
    def record(line: int, text: str) -> tuple[int, Mapping[str, Any]]:
        row = parse_json(text, f"{path}, line {line}")
        if not isinstance(row, dict):
            raise DiscretaError(f"{path}, line {line}: expected one JSON object on each line")
        return line, row

    lines = enumerate(read_text(path).split("\n"), 1)
    return _of_records(path, (record(line, text) for line, text in lines if text.strip()))


def _read_annotations(path: str) -> Table:
    """Read Tiny ImageNet's form: no header, and a file, a label and perhaps more on each line."""
    text = read_text(path)
    delimiter = next((mark for mark in "\t;," if mark in text), " ")
    rows = csv.reader(text.split("\n"), delimiter=delimiter, skipinitialspace=True)
    records = (dict(zip(("file", "label"), row, strict=False)) for row in rows)
    try:
        return _of_records(path, ((n, r) for n, r in enumerate(records, 1) if any(r.values())))
    except csv.Error as error:
        raise DiscretaError(f"{path}, line {rows.line_num}: {error}") from error


def open_parquet(path: str) -> Any:
    from pyarrow.parquet import ParquetFile  # takes time and memory that other layouts are spared

    # With a buffer, a column is read a page at a time, however large its row group is.
    return ParquetFile(path, buffer_size=2**16, pre_buffer=False)


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Give the file's name to whatever goes wrong while it is read."""
    from pyarrow import ArrowException

    try:
        yield
    except (OSError, ArrowException) as error:
        raise DiscretaError(
            f"{path}: not a complete parquet file ({first_line(error)}); fetch it again"
        ) from error


def _read_parquet(path: str) -> Table:
    with reading(path), open_parquet(path) as file:
        plain = [f.name for f in file.schema_arrow if "binary" not in str(f.type)]
        return _of_records(path, enumerate(file.read(plain, use_threads=False).to_pylist(), 1))
