"""Opening parquet files, which may be tables or shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from discreta.errors import DiscretaError, first_line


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
