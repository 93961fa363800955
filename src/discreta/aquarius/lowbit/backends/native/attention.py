"""Fused attention, whose operands may have their tokens or their channels side by side."""

from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.structs import pointer
from discreta.aquarius.lowbit.backends.operators import operator

_KEY_BLOCK = 128
_CHANNEL_STEP = 32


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
    """Attend with queries, keys and values [B, C, H, W], as the products give and take them."""
    shape = operands[0].shape
    queries, keys, values = (x.view(shape[0], heads, shape[1] // heads, -1).mT for x in operands)
    return attend(path, queries, keys, values, scale, **options).mT.view(shape)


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
        _operand(queries, tables[0]),
        _operand(keys, tables[1]),
        _operand(values),
        _operand(out),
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


def _operand(x: Tensor, turns: Tensor | None = None) -> Any:
    strides = x.stride()
    tokens, width = x.shape[2:]
    if x.dtype != torch.float32 or not x.is_cpu or 1 not in strides[2:]:
        raise ValueError(
            "the native kernel needs float32 on the CPU, with adjacent tokens or channels, and got "
            f"{x.dtype} with strides {list(strides)} on {x.device}"
        )
    return structs.Operand(x.data_ptr(), pointer(turns, 2, width, tokens), tokens, *strides)
