"""The product of two-bit weights with rounded activations."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.base import output_side
from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.activations import Layout
from discreta.aquarius.lowbit.backends.native.structs import CPU, for_each_image, pointer
from discreta.aquarius.lowbit.backends.native.weights import SPARE_SCALES, Arrangement
from discreta.aquarius.lowbit.backends.operators import operator

GATES = {None: 0, "geglu": 1, "swiglu": 2}


class Request(NamedTuple):
    """Which outputs are wanted, and how. An operator takes it as a list of numbers."""

    first_row: int
    rows: int
    gate: int
    channels_last: int
    run: int
    """That of the rounded input."""


def _empty_output(
    path: str,
    memory: Tensor,
    shape: Sequence[int],
    geometry: list[int],
    request: Sequence[int],
    *_: object,
) -> Tensor:
    return memory.new_empty(_out_shape(shape, geometry, Request(*request)), dtype=torch.float32)


def _out_shape(shape: Sequence[int], geometry: Sequence[int], request: Request) -> tuple[int, ...]:
    height, width = (output_side(shape[2 + axis], *geometry[axis::2]) for axis in range(2))
    outputs = request.rows // 2 if request.gate else request.rows
    if request.channels_last:
        return shape[0], height * width, outputs
    return shape[0], outputs, height, width


def _native_product(
    path: str,
    memory: Tensor,
    shape: Sequence[int],
    geometry: list[int],
    request: Sequence[int],
    arrangement: list[int],
    codes: Tensor,
    scales: Tensor,
    row_terms: Tensor,
    bias: Tensor | None,
    shift: Tensor | None,
    gain: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """Return a convolution of the activations of `shape` [B, C, H, W] that are in `memory`.

    `geometry` has the kernel's size, the stride, the padding and the dilation, each down and
    across. `csrc/product.h` says what the last four terms do.
    """
    plan = _plan(tuple(shape), tuple(geometry), tuple(request), tuple(arrangement))
    rows = arrangement[0]
    out = torch.empty(*plan.out_shape, dtype=torch.float32, device=CPU)
    job = structs.Product.from_buffer_copy(plan.job)
    plan.layout.place(job.levels, pointer(memory, plan.layout.end, dtype=torch.uint8))
    job.codes = pointer(codes, plan.code_bytes, dtype=torch.uint8)
    job.scales = pointer(scales, plan.scale_count, dtype=torch.float16)
    job.row_terms = pointer(row_terms, 2, rows)
    job.bias = pointer(bias, rows)
    job.out = out.data_ptr()
    if shift is not None:
        job.shift, job.shift_stride = for_each_image(shift, shape[0], request[1])
    if gain is not None:
        job.gain, job.gain_stride = for_each_image(gain, shape[0], job.outputs)
    if residual is not None:
        job.residual = pointer(residual, *plan.out_shape)
    library.of_path(path).call("product", job)
    return out


product = operator(_empty_output)(_native_product)


class _Plan(NamedTuple):
    """All that follows from sizes alone. A small model's step is short enough for it to show."""

    layout: Layout
    out_shape: tuple[int, ...]
    code_bytes: int
    scale_count: int
    job: bytes
    """The kernel's struct, without its pointers."""


@lru_cache(4096)
def _plan(shape: tuple[int, ...], geometry: tuple[int, ...], *numbers: tuple[int, ...]) -> _Plan:
    request = Request(*numbers[0])
    weights = Arrangement(*numbers[1])
    out_shape = _out_shape(shape, geometry, request)
    fits = (
        shape[1] * geometry[0] * geometry[1] <= weights.width
        and 0 <= request.first_row <= weights.rows - request.rows
        and not (request.gate and request.rows % 2)
    )
    if min(out_shape) < 1 or not fits:
        raise ValueError(
            f"{request.rows} outputs of a layer of {weights.rows} cannot take the input "
            f"{list(shape)}"
        )
    images, channels, height, width = shape
    layout = Layout.of(images, channels, height, width, geometry[4], geometry[5], request.run)
    job = structs.Product(
        layout.levels_struct(),
        **weights._asdict(),
        y=_axis(height, *geometry[::2]),
        x=_axis(width, *geometry[1::2]),
        first_row=request.first_row,
        outputs=request.rows // 2 if request.gate else request.rows,
        gate=request.gate,
        channels_last=request.channels_last,
    )
    count = weights.passes * weights.rows * weights.width
    return _Plan(layout, out_shape, count // 4, count // weights.span + SPARE_SCALES, bytes(job))


def _axis(side: int, kernel: int, stride: int, padding: int, dilation: int) -> Any:
    output = output_side(side, kernel, stride, padding, dilation)
    return structs.Axis(side, output, kernel, stride, padding, dilation)
