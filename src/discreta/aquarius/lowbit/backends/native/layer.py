"""A Linear or Conv2d whose weights stay at two bits, and are multiplied as integers."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends import integers, low_rank
from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.native.activations import BY_IMAGE, Norm, Rounded, rounded
from discreta.aquarius.lowbit.backends.native.library import Library
from discreta.aquarius.lowbit.backends.native.product import GATES, product
from discreta.aquarius.lowbit.backends.native.weights import arranged
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized

_NARROW_TYPES = (torch.bfloat16, torch.float16)


class NativeLayer(PackedLayer):
    """Call it as torch's layer, or in two steps, `round` and `multiply`, to fuse its neighbours.

    Those two work on float32 [B, C, H, W] even for a Linear, whose tokens are then the pixels.
    """

    codes: Tensor
    scales: Tensor
    row_terms: Tensor
    kernel_dtype = torch.float32

    def __init__(self, layer: Layer, weight: Quantized, library: Library) -> None:
        super().__init__(layer)
        self.library = library
        kernel = tuple(self.shape[2:]) or (1, 1)
        if not self.is_conv:
            self.stride, self.padding, self.dilation = [1, 1], [0, 0], [1, 1]
        self.is_pointwise = (*kernel, *self.stride, *self.padding) == (1, 1, 1, 1, 0, 0)
        self._geometry = [*kernel, *self.stride, *self.padding, *self.dilation]
        weights = arranged(weight, library.can_fold)
        self.is_folded = bool(weights.arrangement.is_folded)
        self._arrangement = list(weights.arrangement)
        self.register_buffer("codes", weights.codes)
        self.register_buffer("scales", weights.scales)
        self.register_buffer("row_terms", weights.row_terms)

    def compute(self, x: Tensor) -> Tensor:
        if x.dtype in _NARROW_TYPES:
            return self.compute(x.float()).to(x.dtype)
        if not self.is_conv:
            return self._on_tokens(x)
        return self._multiply(self.round(x)) if x.ndim == 4 else self.compute(x[None])[0]

    def _on_tokens(self, x: Tensor) -> Tensor:
        """The first axis of `x` is the batch, so rows [N, C] share nothing, like lone tokens."""
        outputs, channels = self.shape
        self._check(x.shape[-1] == channels, x.shape)
        if not x.numel():
            return x.new_empty(*x.shape[:-1], outputs)
        is_lone = x.ndim < 3 or x.numel() == len(x) * channels
        tokens = x.reshape(1 if is_lone else len(x), -1, channels).contiguous()
        run = 1 if is_lone else integers.RUN
        shape = [tokens.shape[0], channels, 1, tokens.shape[1]]
        sizes = [*shape, 0, 0, run]
        memory = rounded(self.library.path, tokens, None, sizes, None, None, 1, 0.0, False)
        return self._product(memory, shape, [0, outputs, 0, 1, run]).view(*x.shape[:-1], outputs)

    def round(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        norm: Norm | None = None,
        silu: bool = False,
        modulation: tuple[Tensor, Tensor] | None = None,
        doubled: bool = False,
    ) -> Rounded:
        by_column = self.is_pointwise and not silu and not isinstance(norm, nn.GroupNorm)
        return Rounded(
            self.library.path, x, by_column, norm, modulation, silu, self.padding, doubled
        )

    def multiply(
        self,
        x: Rounded,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
        gated: Literal["geglu", "swiglu"] | None = None,
        gate: Tensor | None = None,
        rows: slice | None = None,
    ) -> Tensor:
        """Return `residual + gate * gated(output[:, rows] + shift)`, with the terms that are given.

        `shift` and `gate` are [B or 1, N]. With `gated`, the two halves of the channels are
        multiplied: "geglu" takes the GELU of the second, and "swiglu" the SiLU of the first.
        """
        term: Any = self._modules.get(low_rank.NAME)
        if term is None:
            return self._multiply(x, shift, residual, gated, gate, rows)
        added = term.on_pixels(x.exact().to(term.down.dtype))[:, rows or slice(None)].float()
        out = self._multiply(x, shift, added, rows=rows)
        if gated:
            first, second = out.chunk(2, 1)
            out = first * F.gelu(second) if gated == "geglu" else F.silu(first) * second
        if gate is not None:
            out = out.mul_(gate[..., None, None])
        return out if residual is None else out.add_(residual)

    def _multiply(
        self,
        x: Rounded,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
        gated: str | None = None,
        gate: Tensor | None = None,
        rows: slice | None = None,
    ) -> Tensor:
        fits = (self.is_pointwise or x.run == BY_IMAGE) and x.overhang == self.padding
        self._check(fits and x.shape[1] == self.shape[1], x.shape)
        first, end = (0, self.shape[0]) if rows is None else (rows.start, rows.stop)
        request = [first, end - first, GATES[gated], 0, x.run]
        return self._product(x.memory, x.shape, request, shift, gate, residual)

    def _product(
        self,
        memory: Tensor,
        shape: list[int],
        request: list[int],
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        held = self._buffers  # a step is short enough for getattr to show
        bias = self._parameters.get("bias")
        return product(
            self.library.path,
            memory,
            shape,
            self._geometry,
            request,
            self._arrangement,
            held["codes"],
            held["scales"],
            held["row_terms"],
            None if bias is None else bias.float(),
            None if shift is None else shift.float().contiguous(),
            None if gate is None else gate.float().contiguous(),
            None if residual is None else residual.contiguous(),
        )

    def _check(self, fits: bool, shape: Sequence[int]) -> None:
        if not fits:
            raise ValueError(f"a layer of {self.extra_repr()} cannot take the input {list(shape)}")
