"""The product of two-bit weights with rounded activations."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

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
    plan = _plan(*shape, rows, group_size, gated, *geometry)
    out = torch.empty(*plan.out_shape, dtype=torch.float32, device=CPU)
    job = structs.Product.from_buffer_copy(plan.job)
    plan.layout.place(job.levels, pointer(memory, plan.layout.end, dtype=torch.uint8))
    job.codes = pointer(codes, plan.blocks, 32, dtype=torch.uint8)
    job.scales = pointer(scales, plan.groups, dtype=torch.float16)
    job.row_sums = pointer(row_sums, rows)
    job.out = out.data_ptr()
    if bias is not None and bias.ndim == 2:
        job.bias = pointer(bias, shape[0], rows)
        job.bias_stride = rows
    elif bias is not None:
        job.bias = pointer(bias, rows)
    if residual is not None:
        job.residual = pointer(residual, *plan.out_shape)
    library.of_path(path).call("product", job)
    return out


product = operator(_empty_output)(_native_product)


class _Plan(NamedTuple):
    """All that follows from sizes alone. A small model's step is short enough for it to show."""

    layout: Layout
    out_shape: tuple[int, ...]
    blocks: int
    groups: int
    job: bytes
    """The kernel's struct, without its pointers."""


@lru_cache(4096)
def _plan(*sizes: int) -> _Plan:
    images, channels, height, width, rows, group_size, gated, *geometry = sizes
    layout = Layout.of(images, channels, height, width, *geometry[4:6])
    down = _axis(height, *geometry[::2])
    across = _axis(width, *geometry[1::2])
    out_shape = (images, rows // 2 if gated else rows, down.output, across.output)
    if min(out_shape) < 1 or (gated and rows % 2):
        raise ValueError(f"a layer of {rows} outputs cannot take the input {list(sizes[:4])}")
    count = rows * channels * geometry[0] * geometry[1]
    groups = -(-count // group_size)
    job = structs.Product(
        layout.levels_struct(),
        y=down,
        x=across,
        rows=rows,
        group_size=group_size,
        last_group=groups - 1,
        gated=gated,
    )
    return _Plan(layout, out_shape, -(-count // 128), groups, bytes(job))


def _axis(side: int, kernel: int, stride: int, padding: int, dilation: int) -> Any:
    output = output_side(side, kernel, stride, padding, dilation)
    return structs.Axis(side, output, kernel, stride, padding, dilation)
