"""A Linear or Conv2d whose weights stay at two bits, and are multiplied as integers."""

from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends import low_rank
from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.native.activations import Rounded
from discreta.aquarius.lowbit.backends.native.library import Library
from discreta.aquarius.lowbit.backends.native.product import product
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized, as_groups


class NativeLayer(PackedLayer):
    """Call it as torch's layer, or in two steps, `round` and `multiply`, to fuse its neighbours.

    Those two work on [B, C, H, W] even for a Linear, whose tokens are then the pixels.
    """

    codes: Tensor
    scales: Tensor
    row_sums: Tensor
    kernel_dtype = torch.float32

    def __init__(self, layer: Layer, weight: Quantized, library: Library) -> None:
        super().__init__(layer)
        self.library = library
        self.group_size = weight.group_size
        kernel = tuple(self.shape[2:]) or (1, 1)
        if not self.is_conv:
            self.stride, self.padding, self.dilation = [1, 1], [0, 0], [1, 1]
        self.is_pointwise = (*kernel, *self.stride, *self.padding) == (1, 1, 1, 1, 0, 0)
        self._geometry = [*kernel, *self.stride, *self.padding, *self.dilation]
        # Eight bytes at a time: each digit is below 4, so nothing carries from one to the next.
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

    def compute(self, x: Tensor) -> Tensor:
        if self.is_conv:
            return self._multiply(self.round(x)) if x.ndim == 4 else self.compute(x[None])[0]
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.shape[0])
        tokens = x.reshape(-1, x.shape[-1]).T[None, :, None]
        return self._multiply(self.round(tokens))[0, :, 0].T.contiguous().view(*x.shape[:-1], -1)

    def round(
        self, x: Tensor, norm: nn.GroupNorm | nn.LayerNorm | None = None, silu: bool = False
    ) -> Rounded:
        by_column = self.is_pointwise and not silu and not isinstance(norm, nn.GroupNorm)
        return Rounded(self.library.path, x.contiguous(), by_column, norm, silu, self.padding)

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
        term: Any = self._modules.get(low_rank.NAME)
        if term is None:
            return self._multiply(x, shift, residual, gated)
        added = term.on_pixels(x.exact())
        out = self._multiply(x, shift, added, False)
        if gated:
            values, gates = out.chunk(2, 1)
            out = values * nn.functional.gelu(gates)
        return out if residual is None else out.add_(residual)

    def _multiply(
        self,
        x: Rounded,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
        gated: bool = False,
    ) -> Tensor:
        fits = (self.is_pointwise or not x.by_column) and x.overhang == self.padding
        if x.shape[1] != self.shape[1] or not fits:
            raise ValueError(
                f"a layer of {self.extra_repr()} cannot take the input {list(x.shape)}"
            )
        held = self._buffers  # a step is short enough for getattr to show
        bias: Tensor | None = self._parameters.get("bias")
        if shift is not None:
            bias = shift if bias is None else shift + bias
            bias = bias.expand(x.shape[0], self.shape[0]).contiguous()
        return product(
            self.library.path,
            x.memory,
            x.shape,
            self._geometry,
            held["codes"],
            held["scales"],
            held["row_sums"],
            self.group_size,
            bias,
            None if residual is None else residual.contiguous(),
            gated,
        )


def _row_sums(weight: Quantized) -> Tensor:
    rows, depth = len(weight.codes), weight.codes[0].numel()
    if depth % weight.group_size:
        return weight.dequantize().view(rows, depth).sum(1)
    # Without a float copy of the weight, which would take longer than the rest of loading.
    kind = torch.int16 if weight.group_size < 2**15 else torch.int32
    sums = weight.codes.reshape(-1, weight.group_size).sum(1, dtype=kind)
    return (sums * weight.scales.float()).view(rows, -1).sum(1)
