"""The product of a few rows with weights that are not quantized."""

from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.base import HalfLayer
from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.stand_ins import StandIn
from discreta.aquarius.lowbit.backends.native.structs import pointer
from discreta.aquarius.lowbit.backends.operators import operator
from discreta.aquarius.lowbit.backends.swaps import unswapped


class HalfLinear(StandIn, HalfLayer):
    """An unquantized Linear, which for one row an image reads its 16-bit weights as they are."""

    stock = HalfLayer

    @staticmethod
    def covers(block: Any) -> bool:
        return (
            not block.is_conv and block.shape[1] % 32 == 0 and block.weight.dtype == torch.float16
        )

    def compute(self, x: Tensor) -> Tensor:
        with unswapped():
            if x.ndim == 2 and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
                return _native_half_product(x.contiguous(), self.weight, self.bias)
        return super().compute(x)


def _empty_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], len(weight))


@operator(_empty_rows)
def _native_half_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    rows = x.shape[0]
    out = x.new_empty(rows, outputs)
    job = structs.HalfProduct(
        pointer(x, rows, inputs),
        pointer(weight, outputs, inputs, dtype=torch.float16),
        pointer(bias, outputs),
        out.data_ptr(),
        rows,
        inputs,
        outputs,
    )
    library.load().call("half_product", job)
    return out
