"""Knowing an image again without having it: a digest, and bits that its copies nearly share.

The bits are the signs of random projections of the sketch (Charikar, 2002). The share of them
in which two images differ is the angle between their sketches, over pi.
"""

import hashlib

import numpy as np

from discreta.data.carving import Split
from discreta.data.content import content_of
from discreta.data.likeness import SKETCH_BYTES, centred, folded
from discreta.data.neighbours import nearest

_DIGEST_BYTES = 8
_BITS = 448
_MOST_CHANGED = 12  # bits, between an image and its copy
_NEIGHBOURS = 8


def sign(split: Split) -> np.ndarray:
    """Return uint8 [N, 64]. An image that others here are merely like keeps its digest alone."""
    bits = _bits(split)
    near, is_close = _close(bits)
    bits[(is_close & (split.groups[near] != split.groups[:, None])).any(axis=1)] = 0
    return np.hstack([split.digests[:, None].view(np.uint8), np.packbits(bits, axis=1)])


def match(signatures: np.ndarray, other: Split) -> np.ndarray:
    """Return for each image of `other` the index of the signature of a copy of it, or -1."""
    known = len(signatures)
    bits = np.vstack([np.unpackbits(signatures[:, _DIGEST_BYTES:], axis=1), _bits(other)])
    # Equal bits would fill each other's lists of neighbours, so each pattern takes part once.
    packed = np.packbits(bits, axis=1).view(f"V{_BITS // 8}").ravel()
    _, first, same = np.unique(packed, return_index=True, return_inverse=True)
    near, is_close = _close(bits[first])
    candidates = np.column_stack([first, first[near]])
    is_match = np.column_stack([bits[first].any(axis=1), is_close]) & (candidates < known)
    best = candidates[np.arange(len(first)), is_match.argmax(axis=1)]
    by_bits = np.where(is_match.any(axis=1), best, -1)[same[known:]]
    digests = np.ascontiguousarray(signatures[:, :_DIGEST_BYTES]).view("<u8").ravel()
    index = {digest: i for i, digest in enumerate(digests.tolist())}
    pairs = zip(other.digests.tolist(), by_bits.tolist(), strict=True)
    return np.array([index.get(digest, guess) for digest, guess in pairs], int)


def _bits(split: Split) -> np.ndarray:
    """Return uint8 [N, 448] of 0 and 1. All are 0 for an image that is too flat to be told."""
    # A model file keeps the bits, and numpy does not promise the same random numbers for ever.
    stream = hashlib.shake_128(b"discreta.signatures").digest(SKETCH_BYTES * _BITS // 8)
    planes = np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(-1, _BITS) * np.float32(2) - 1
    sketches = content_of(split.images).sketches()
    bits = np.zeros((len(split), _BITS), np.uint8)
    for start in range(0, len(split), 4096):
        values = centred(sketches[split.rows[start : start + 4096]])
        bits[start : start + 4096] = folded(values) @ planes > 0
    return bits


def _close(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's nearest rows, and which of them are near enough for a copy."""
    near = nearest(bits, _NEIGHBOURS)
    packed = np.packbits(bits, axis=1)
    changed = np.bitwise_count(packed[near] ^ packed[:, None]).sum(axis=2)
    has_bits = packed.any(axis=1)
    return near, (near >= 0) & (changed <= _MOST_CHANGED) & has_bits[near] & has_bits[:, None]
