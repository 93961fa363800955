"""What the formats of shards share."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from discreta.data.decoding import Held
from discreta.data.images import FileImages


class Sample(NamedTuple):
    name: str
    place: tuple[int, int] | None
    """Two numbers that the format finds the image by, or None if the sample has no image."""
    values: tuple[str, ...]
    """Its label or captions."""


Fetch = Callable[[str, int, int], bytes]
"""Returns the image at a place in a shard."""


class ShardImages(FileImages):
    """Images whose paths are `shard/name`. Only their names and places stay in memory."""

    def __init__(
        self, root: str, entries: Iterable[tuple[str, str, tuple[int, int]]], fetch: Fetch
    ) -> None:
        self._fetch, self._places = fetch, array("q")
        numbers: dict[str, int] = {}

        def paths() -> Iterator[str]:
            for shard, name, place in entries:
                self._places.extend((numbers.setdefault(shard, len(numbers)), *place))
                yield f"{shard}/{name}"

        super().__init__(root, paths())
        self._shards = list(numbers)

    def file(self, index: int) -> str:
        return self._shards[self._places[3 * index]]

    def encoded(self, index: int) -> Held:
        place = self._places[3 * index + 1 : 3 * index + 3]
        return Held(self.path(index), self._fetch(self.file(index), *place))
