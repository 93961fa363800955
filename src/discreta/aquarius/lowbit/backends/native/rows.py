"""The product of a few rows, one for each image, with weights that are not quantized."""

from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.base import HalfLayer
from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.stand_ins import StandIn
from discreta.aquarius.lowbit.backends.native.structs import pointer
from discreta.aquarius.lowbit.backends.operators import operator
from discreta.aquarius.lowbit.backends.swaps import MOST_ROWS_ALONE, Function, by_image, unswapped

_INPUTS_STEP = 32


class HalfLinear(StandIn, HalfLayer):
    """An unquantized Linear, which for one row an image reads its 16-bit weights as they are."""

    stock = HalfLayer

    @staticmethod
    def covers(block: Any) -> bool:
        fits = not block.is_conv and block.shape[1] % _INPUTS_STEP == 0
        return fits and block.weight.dtype == torch.float16

    def compute(self, x: Tensor) -> Tensor:
        with unswapped():
            if x.ndim == 2 and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
                return _native_rows_product(x.contiguous(), self.weight, self.bias)
        return super().compute(x)


def swapped_linear(
    stock: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """`linear`, in which no image's result depends on the batch."""
    is_covered = (
        not kwargs
        and structs.are_plain(input, weight, bias)
        and input.ndim == weight.ndim == 2
        and len(input) <= MOST_ROWS_ALONE
        and input.shape[1] == weight.shape[1]
        and weight.shape[1] % _INPUTS_STEP == 0
        and weight.is_contiguous()
        and (bias is None or bias.shape == weight.shape[:1])
    )
    if not is_covered:
        return by_image(stock, input, weight, bias, **kwargs)
    return _native_rows_product(
        input.contiguous(), weight, None if bias is None else bias.contiguous()
    )


def _empty_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], len(weight))


@operator(_empty_rows)
def _native_rows_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    rows = x.shape[0]
    is_half = weight.dtype == torch.float16
    out = x.new_empty(rows, outputs)
    job = structs.RowsProduct(
        pointer(x, rows, inputs),
        pointer(weight, outputs, inputs, dtype=torch.float16 if is_half else torch.float32),
        pointer(bias, outputs),
        out.data_ptr(),
        rows,
        inputs,
        outputs,
        is_half,
    )
    library.load().call("rows_product", job)
    return out
