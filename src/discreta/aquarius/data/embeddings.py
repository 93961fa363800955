"""The captions' embeddings in the cache. Each is padded only to a length near its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from discreta.aquarius.data.cache import Compute, Shards, records
from discreta.aquarius.encoders.text import USUAL_TOKENS, TextEncoder

_FEWEST_TOKENS = 8
_TOKENS_AT_ONCE = 4096


@dataclass(frozen=True)
class Embeddings:
    groups: list[Shards]
    """The texts of each padded length, from the shortest to the longest."""
    group_of: np.ndarray
    place_of: np.ndarray

    def __getitem__(self, texts: np.ndarray) -> np.ndarray:
        """Return records of `context` and `mask`, padded to the longest among them."""
        groups = self.group_of[texts]
        rows = np.zeros(len(texts), self.groups[groups.max(initial=0)].row)
        for group in np.unique(groups):
            found = self.groups[group][self.place_of[texts[groups == group]]]
            for name in ("context", "mask"):
                rows[name][groups == group, : found[name].shape[1]] = found[name]
        return rows


def plan_embeddings(
    texts: list[str], folder: Path, encoder: TextEncoder
) -> tuple[Embeddings | None, list[tuple[Shards, Compute]]]:
    """Return where the embeddings of `texts` will lie, and the jobs that put them there."""
    if not encoder.takes_text:
        return None, []
    lengths, group_of = np.unique(_padded_lengths(texts, encoder), return_inverse=True)
    unmasked = () if encoder.settings.encoder_mask else ("unmasked",)
    recipe = (encoder.source.identity, encoder.settings.normalize, *unmasked)
    place_of = np.empty(len(texts), np.int64)
    jobs: list[tuple[Shards, Compute]] = []
    for group, tokens in enumerate(lengths.tolist()):
        members = np.flatnonzero(group_of == group)
        place_of[members] = np.arange(len(members))
        own = [texts[i] for i in members]
        row = np.dtype([("context", np.float16, (tokens, encoder.width)), ("mask", bool, tokens)])
        shards = Shards.plan(folder, recipe, map(str.encode, own), row)
        jobs.append((shards, partial(_embed, own, encoder, row)))
    return Embeddings([shards for shards, _ in jobs], group_of, place_of), jobs


def _padded_lengths(texts: list[str], encoder: TextEncoder) -> np.ndarray:
    """Powers of two waste at most half, and leave a compiled step few shapes to meet."""
    if encoder.settings.sees_padding:
        return np.full(len(texts), encoder.length)
    fewest = USUAL_TOKENS if encoder.settings.max_tokens else _FEWEST_TOKENS
    powers = 2 ** np.ceil(np.log2(np.maximum(encoder.count(texts), fewest))).astype(int)
    return np.minimum(powers, encoder.limit)


def _embed(
    texts: list[str], encoder: TextEncoder, row: np.dtype, rows: range
) -> Iterator[np.ndarray]:
    (tokens,) = row["mask"].shape
    size = max(1, _TOKENS_AT_ONCE // max(tokens, USUAL_TOKENS))
    for start in rows[::size]:
        context, mask = encoder(texts[start : min(rows.stop, start + size)], tokens)
        yield records(row, context=context, mask=mask)
