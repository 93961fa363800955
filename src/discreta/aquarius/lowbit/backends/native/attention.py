"""Fused attention, on tensors whose channels come before their tokens."""

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.structs import pointer
from discreta.aquarius.lowbit.backends.operators import operator

_KEY_BLOCK = 128


def attend(
    kernel: library.Library,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    scale: float,
    bias: Tensor | None = None,
) -> Tensor:
    """Return softmax(scale · QᵀK + bias) V for each head, in the shape of `queries` [B, C, ...].

    `keys` and `values` are [B, C, ...] too, and `bias` is [B, keys].
    """
    return _native_attention(kernel.path, queries, keys, values, heads, scale, bias)


def _empty_like_queries(path: str, queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape)


@operator(_empty_like_queries)
def _native_attention(
    path: str,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    scale: float,
    bias: Tensor | None,
) -> Tensor:
    images, channels = queries.shape[:2]
    if not queries.numel() or not keys.numel() or heads < 1 or channels % heads:
        raise ValueError(
            f"{heads} heads cannot attend from {list(queries.shape)} to {list(keys.shape)}"
        )
    width, query_count, key_count = (
        channels // heads,
        queries.shape[2:].numel(),
        keys.shape[2:].numel(),
    )
    even, padded = width + width % 2, key_count + -key_count % _KEY_BLOCK
    rounded = queries.new_empty(images * heads * 2 * padded * even, dtype=torch.int16)
    scales, out = queries.new_empty(images * heads * (even + 1)), queries.new_empty(queries.shape)
    job = structs.Attention(
        queries=pointer(queries, *queries.shape),
        keys=pointer(keys, images, channels, *keys.shape[2:]),
        values=pointer(values, *keys.shape),
        bias=pointer(bias, images, key_count),
        out=out.data_ptr(),
        rounded=rounded.data_ptr(),
        scales=scales.data_ptr(),
        images=images,
        heads=heads,
        width=width,
        query_count=query_count,
        key_count=key_count,
        scale=scale,
    )
    library.of_path(path).call("attention", job)
    return out
