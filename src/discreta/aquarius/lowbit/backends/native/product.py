"""The product of two-bit weights with rounded activations."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.base import output_side
from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.activations import Layout
from discreta.aquarius.lowbit.backends.native.structs import CPU, pointer
from discreta.aquarius.lowbit.backends.operators import operator


def _empty_output(
    path: str,
    memory: Tensor,
    shape: Sequence[int],
    geometry: list[int],
    codes: Tensor,
    scales: Tensor,
    row_sums: Tensor,
    group_size: int,
    bias: Tensor | None,
    residual: Tensor | None,
    gated: bool,
) -> Tensor:
    sides = (output_side(shape[2 + axis], *geometry[axis::2]) for axis in range(2))
    return row_sums.new_empty(shape[0], len(row_sums) // (1 + gated), *sides)


def _native_product(
    path: str,
    memory: Tensor,
    shape: Sequence[int],
    geometry: list[int],
    codes: Tensor,
    scales: Tensor,
    row_sums: Tensor,
    group_size: int,
    bias: Tensor | None,
    residual: Tensor | None,
    gated: bool,
) -> Tensor:
    """Return a convolution of the activations of `shape` [B, C, H, W] that are in `memory`.

    `geometry` has the kernel's size, the stride, the padding and the dilation, each down and
    across. `bias` is [N] or [B, N].
    """
    rows = row_sums.shape[0]
    layout, down, across = _plan(*shape, *geometry)
    out_shape = (shape[0], rows // 2 if gated else rows, down.output, across.output)
    if min(out_shape) < 1 or (gated and rows % 2):
        raise ValueError(f"a layer of {rows} outputs cannot take the input {list(shape)}")
    count = rows * shape[1] * geometry[0] * geometry[1]
    groups = -(-count // group_size)
    is_by_image = bias is not None and bias.ndim == 2
    out = torch.empty(out_shape, dtype=torch.float32, device=CPU)
    job = structs.Product(
        layout.at(pointer(memory, layout.end, dtype=torch.uint8)),
        pointer(codes, -(-count // 128), 32, dtype=torch.uint8),
        pointer(scales, groups, dtype=torch.float16),
        pointer(row_sums, rows),
        pointer(bias, shape[0], rows) if is_by_image else pointer(bias, rows),
        pointer(residual, *out_shape),
        out.data_ptr(),
        down,
        across,
        rows,
        group_size,
        groups - 1,
        rows if is_by_image else 0,
        gated,
    )
    library.of_path(path).call("product", job)
    return out


product = operator(_empty_output)(_native_product)


@lru_cache(1024)
def _plan(images: int, channels: int, height: int, width: int, *geometry: int) -> tuple[Any, ...]:
    """Return the layout of the activations, and the structs of the two axes."""
    layout = Layout.of(images, channels, height, width, *geometry[4:6])
    return layout, _axis(height, *geometry[::2]), _axis(width, *geometry[1::2])


def _axis(side: int, kernel: int, stride: int, padding: int, dilation: int) -> Any:
    output = output_side(side, kernel, stride, padding, dilation)
    return structs.Axis(side, output, kernel, stride, padding, dilation)
