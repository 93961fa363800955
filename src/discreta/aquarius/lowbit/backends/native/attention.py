"""Fused attention, whose operands may have their tokens or their channels side by side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.structs import pointer
from discreta.aquarius.lowbit.backends.operators import operator

_KEY_BLOCK = 128
_CHANNEL_STEP = 32
_LEAST_PRODUCTS = 2**21  # in an image; for fewer, calling the kernel costs more than it saves


def attend(
    path: str,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    bias: Tensor | None = None,
    turns: Tensor | None = None,
    epsilon: float = 0.0,
) -> Tensor:
    """Return softmax(scale · QKᵀ + bias) V for operands [B, heads, tokens, width], as torch does.

    `bias` is [B, keys]. With `turns`, from `rotary_turns`, queries and keys first get an RMS norm
    and their rotary positions.
    """
    return _native_attention(path, queries, keys, values, scale, bias, turns, epsilon)


def attend_pixels(
    path: str, operands: list[Tensor], heads: int, scale: float, **options: Any
) -> Tensor:
    """Attend with queries, keys and values [B, C, H, W], as the products give and take them.

    The keys and the values may also be tokens [B, T, C].
    """

    def split(x: Tensor) -> Tensor:
        if x.ndim == 3:
            return x.unflatten(2, (heads, -1)).transpose(1, 2)
        return x.view(x.shape[0], heads, x.shape[1] // heads, -1).mT

    queries, keys, values = map(split, operands)
    return attend(path, queries, keys, values, scale, **options).mT.view(operands[0].shape)


def swapped_attention(
    stock: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, on the kernel wherever that covers the call."""
    operands = query, key, value
    mask = attn_mask
    if mask is not None and mask.ndim == 4 and mask.shape[1] > 1 and mask.shape[2] == 1:
        mask = mask[:, :1] if (mask == mask[:, :1]).all() else mask  # diffusers repeats it by head
    if dropout_p or is_causal or not _is_covered(operands, mask):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return stock(*operands, attn_mask, dropout_p, is_causal, **options)
    if mask is not None:
        mask = mask.float().log() if mask.dtype == torch.bool else mask.float()
        mask = mask[:, 0, 0].expand(len(key), -1).contiguous()
    queries, keys, values = (x.float() for x in operands)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return attend(library.load().path, queries, keys, values, scale, mask).to(query.dtype)


def _is_covered(operands: tuple[Tensor, Tensor, Tensor], mask: Tensor | None) -> bool:
    query, key, value = operands
    tensors = operands if mask is None else (*operands, mask)
    if not all(x.ndim == 4 and x.is_cpu and not (x.requires_grad or x.is_nested) for x in tensors):
        return False
    images, heads, _, width = query.shape
    count = key.shape[2]
    return (
        query.numel() * count >= _LEAST_PRODUCTS * max(images, 1)
        and key.shape == value.shape == (images, heads, count, width)
        and query.dtype == key.dtype == value.dtype != torch.float64
        and all(x.stride(3) == 1 for x in operands)
        and (mask is None or mask.shape in ((images, 1, 1, count), (1, 1, 1, count)))
    )


def rotary_turns(cos: Tensor, sin: Tensor, gains: Tensor) -> Tensor:
    """Return the tables that multiply by an RMS norm's `gains`, and then turn each adjacent pair.

    `cos` and `sin` are [tokens, width]. `gains` is [2, width], the queries' and then the keys'.
    """
    evens, odds = gains.unflatten(1, (-1, 2)).unbind(2)
    crossed = torch.stack([-odds, evens], 2).flatten(1)
    return torch.stack([gains[..., None] * cos.T, crossed[..., None] * sin.T], 1).contiguous()


def _empty_output(path: str, queries: Tensor, *_: object) -> Tensor:
    """Its tokens are side by side if the queries' are, and otherwise all its heads' channels."""
    images, heads, tokens, width = queries.shape
    if queries.stride(3) != 1:
        return queries.new_empty(images, heads, width, tokens).mT
    return queries.new_empty(images, tokens, heads, width).transpose(1, 2)


@operator(_empty_output)
def _native_attention(
    path: str,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    bias: Tensor | None,
    turns: Tensor | None,
    epsilon: float,
) -> Tensor:
    images, heads, tokens, width = queries.shape
    count = keys.shape[2]
    fits = keys.shape == values.shape == (images, heads, count, width)
    can_turn = turns is None or (tokens == count and width % 2 == 0)
    if not (fits and can_turn and count and queries.numel()):
        raise ValueError(f"{list(queries.shape)} cannot attend to {list(keys.shape)}")
    channels = 2 * images * heads * (width + -width % _CHANNEL_STEP)
    rounded = queries.new_empty(channels * (count + -count % _KEY_BLOCK), dtype=torch.int16)
    ranges = queries.new_empty(channels, 2)
    out = _empty_output(path, queries)
    tables = (None, None) if turns is None else turns
    job = structs.Attention(
        structs.operand(queries, tables[0]),
        structs.operand(keys, tables[1]),
        structs.operand(values),
        structs.operand(out),
        bias=pointer(bias, images, count),
        rounded=rounded.data_ptr(),
        ranges=ranges.data_ptr(),
        images=images,
        heads=heads,
        width=width,
        scale=scale,
        epsilon=epsilon,
    )
    library.of_path(path).call("attention", job)
    return out
