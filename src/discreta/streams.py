"""Standard output and error for a command, whose work must outlast whoever reads them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from discreta.errors import DiscretaError


class _Lasting:
    """A stream that goes to the null device once its reader has left, as after `| head`."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._outlasting():
            try:
                self._stream.write(text)
            except UnicodeEncodeError:  # a file's name may be any bytes
                self._stream.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        with self._outlasting():
            self._stream.flush()

    @contextmanager
    def _outlasting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # The stream keeps what it could not write, and would fail on it again at exit.
            with open(os.devnull, "w") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())
            if self._holds_results and not isinstance(error, BrokenPipeError):
                raise DiscretaError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def lasting_streams() -> Iterator[None]:
    """Let the work inside finish although its output is no longer read."""
    with open(os.devnull, "w") as null:  # noqa: PTH123
        out: Any = _Lasting(sys.stdout or null, holds_results=True)
        error: Any = _Lasting(sys.stderr or null, holds_results=False)
        with redirect_stdout(out), redirect_stderr(error):
            try:
                yield
            finally:
                error.flush()
                out.flush()
