"""Near neighbours in time N log N, by random projection trees (Dasgupta and Freund, 2008)."""

from collections.abc import Iterator

import numpy as np

_TREES = 6
_LEAF = 256
_CHUNK = 2**14


def nearest(points: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` near rows for each row of uint8 `points`, nearest first; -1 fills up.

    A tree halves its points at the median, so its cost does not depend on how crowded they are.
    """
    generator = np.random.default_rng(0)
    total = len(points)
    none = np.iinfo(np.int64).max
    best = np.full((total, count), none)  # distance * total + row, which sorts without ties
    for _ in range(_TREES if total > _LEAF else 1):
        for leaf in _leaves(points, np.arange(total), generator):
            found = _squared_distances(points[leaf]) * total + leaf
            np.fill_diagonal(found, none)
            if len(leaf) > count:
                found = np.partition(found, count, axis=1)[:, :count]
            merged = np.sort(np.hstack([best[leaf], found]), axis=1)
            merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = none
            best[leaf] = np.sort(merged, axis=1)[:, :count]
    return np.where(best == none, -1, best % max(1, total))


def _squared_distances(points: np.ndarray) -> np.ndarray:
    values = points.astype(np.float32) - 128  # the products are then exact, on any machine
    products = (values @ values.T).astype(np.int64)
    return products.diagonal()[:, None] + products.diagonal() - 2 * products


def _leaves(
    points: np.ndarray, rows: np.ndarray, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rows
        return
    one, other = points[generator.choice(rows, 2, replace=False)].astype(np.float32)
    direction = np.trunc((one - other) / 2) + generator.integers(-1, 2, len(one)).astype(np.float32)
    chunks = np.array_split(rows, -(-len(rows) // _CHUNK))
    heights = np.concatenate([points[chunk].astype(np.float32) @ direction for chunk in chunks])
    for half in np.array_split(rows[np.argsort(heights, kind="stable")], 2):
        yield from _leaves(points, half, generator)
