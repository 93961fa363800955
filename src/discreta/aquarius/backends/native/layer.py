"""A Linear or Conv2d whose weights stay at two bits, and are multiplied as integers."""

from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.backends.base import PackedLayer
from discreta.aquarius.backends.native import structs
from discreta.aquarius.backends.native.library import Library
from discreta.aquarius.backends.native.rounding import Rounded
from discreta.aquarius.backends.native.structs import pointer
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized, as_groups


class NativeLayer(PackedLayer):
    """Call it as torch's layer, or in two steps, `round` and `multiply`, to fuse its neighbours.

    Those two work on [B, C, H, W] even for a Linear, whose tokens are then the pixels.
    """

    codes: Tensor
    scales: Tensor
    row_sums: Tensor

    def __init__(self, layer: Layer, weight: Quantized, library: Library) -> None:
        super().__init__(layer)
        self.library, self.group_size = library, weight.group_size
        self.kernel = tuple(self.shape[2:]) or (1, 1)
        if not self.is_conv:
            self.stride, self.padding, self.dilation = [1, 1], [0, 0], [1, 1]
        self.is_pointwise = (*self.kernel, *self.stride, *self.padding) == (1, 1, 1, 1, 0, 0)
        # The sum carries between a word's bytes never, because each digit is below 4.
        digits = as_groups(weight.codes, 128).add(1).view(torch.int64).view(-1, 4, 4)
        packed = (
            digits[:, 0]
            .add(digits[:, 1], alpha=4)
            .add_(digits[:, 2], alpha=16)
            .add_(digits[:, 3], alpha=64)
        )
        self.register_buffer("codes", packed.view(torch.uint8))
        self.register_buffer("scales", weight.scales.contiguous())
        self.register_buffer("row_sums", _row_sums(weight))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_conv:
            return self.multiply(self.round(x)) if x.ndim == 4 else self(x[None])[0]
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.shape[0])
        tokens = x.reshape(-1, x.shape[-1]).T[None, :, None]
        return self.multiply(self.round(tokens))[0, :, 0].T.contiguous().view(*x.shape[:-1], -1)

    def round(
        self, x: Tensor, norm: nn.GroupNorm | nn.LayerNorm | None = None, silu: bool = False
    ) -> Rounded:
        by_column = self.is_pointwise and not silu and not isinstance(norm, nn.GroupNorm)
        overhang = (self.padding[0], self.padding[1])
        return Rounded(self.library, x.contiguous(), by_column, norm, silu, overhang)

    def multiply(
        self,
        x: Rounded,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
        gated: bool = False,
    ) -> Tensor:
        """Return the layer's output, plus `shift` [B or 1, N] and `residual` if they are given.

        If `gated`, it is the first half of the channels times the GELU of the second (GEGLU).
        """
        (images, channels, *sides), (rows, wanted) = x.shape, self.shape[:2]
        down, across = (self._axis(index, side) for index, side in enumerate(sides))
        fits = (self.is_pointwise or not x.by_column) and list(x.overhang) == self.padding
        if (
            channels != wanted
            or min(down.output, across.output) < 1
            or not fits
            or (gated and rows % 2)
        ):
            raise ValueError(
                f"a layer of {self.extra_repr()} cannot take the input {list(x.shape)}"
            )
        shape = (images, rows // 2 if gated else rows, down.output, across.output)
        out, bias = torch.empty(shape, dtype=torch.float32, device="cpu"), self.bias
        if shift is not None:
            bias = (shift if bias is None else shift + bias).expand(images, rows).contiguous()
        residual = None if residual is None else residual.contiguous()
        count = self.shape.numel()
        groups = -(-count // self.group_size)
        job = structs.Product(
            levels=x.levels,
            codes=pointer(self.codes, -(-count // 128), 32, dtype=torch.uint8),
            scales=pointer(self.scales, groups, dtype=torch.float16),
            row_sums=pointer(self.row_sums, rows),
            bias=pointer(bias, rows) if shift is None else pointer(bias, images, rows),
            residual=pointer(residual, *shape),
            out=out.data_ptr(),
            y=down,
            x=across,
            rows=rows,
            group_size=self.group_size,
            last_group=groups - 1,
            bias_stride=0 if shift is None else rows,
            gated=gated,
        )
        self.library.call("product", job)
        return out

    def _axis(self, index: int, side: int) -> Any:
        kernel, stride = self.kernel[index], self.stride[index]
        padding, dilation = self.padding[index], self.dilation[index]
        output = (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        return structs.Axis(side, output, kernel, stride, padding, dilation)


def _row_sums(weight: Quantized) -> Tensor:
    rows, depth = len(weight.codes), weight.codes[0].numel()
    if depth % weight.group_size:
        return weight.dequantize().view(rows, depth).sum(1)
    # Without a float copy of the weight, which would take longer than the rest of loading.
    kind = torch.int16 if weight.group_size < 2**15 else torch.int32
    sums = weight.codes.reshape(-1, weight.group_size).sum(1, dtype=kind)
    return (sums * weight.scales.float()).view(rows, -1).sum(1)
