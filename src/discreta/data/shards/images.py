"""What the formats of shards share."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from discreta.data.decoding import Held
from discreta.data.images import FileImages


class Sample(NamedTuple):
    name: str
    place: tuple[int, int] | None
    """Two numbers that the format finds the image by, or None if the sample has no image."""
    values: tuple[str, ...]
    """Its label or captions."""
    split: str | None = None
    """If the sample itself says which it is in."""
    is_numbered: bool = False
    """Whether its label is the name that the shard gives to a class number."""


Fetch = Callable[[str, int, int], bytes]
"""Returns the image at a place in a shard."""


class ShardImages(FileImages):
    """Images whose paths are `shard/name`. Only their names and places stay in memory."""

    def __init__(self, root: str, fetch: Fetch) -> None:
        super().__init__(root)
        self._fetch, self._places = fetch, array("q")
        self._shards: list[str] = []

    def add(self, shard: str, name: str, place: tuple[int, int]) -> None:
        if shard not in self._shards[-1:]:
            self._shards.append(shard)
        self._places.extend((len(self._shards) - 1, *place))
        self.append(f"{shard}/{name}")

    def file(self, index: int) -> str:
        return self._shards[self._places[3 * index]]

    def encoded(self, index: int) -> Held:
        place = self._places[3 * index + 1 : 3 * index + 3]
        return Held(self.path(index), self._fetch(self.file(index), *place))
