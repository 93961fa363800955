"""Each visitor's newest press of Draw or Stop, which alone decides what the server does for them.

The browser numbers its presses, because their requests can overtake each other. gradio's own
cancelling waits for the next picture, and drops the presses that come meanwhile.
"""

import threading
from typing import NamedTuple


class Press(NamedTuple):
    number: int
    is_stop: bool = False


class Presses:
    def __init__(self) -> None:
        self._newest: dict[str | None, Press] = {}
        self._lock = threading.Lock()

    def add(self, visitor: str | None, press: Press) -> None:
        with self._lock:
            self._newest[visitor] = max(press, self._newest.get(visitor, press))

    def newest(self, visitor: str | None) -> Press | None:
        """Return None for a visitor who has left."""
        return self._newest.get(visitor)

    def forget(self, visitor: str | None) -> None:
        with self._lock:
            self._newest.pop(visitor, None)
