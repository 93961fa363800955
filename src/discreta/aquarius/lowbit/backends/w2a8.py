"""`w2a8`: weights of two bits and activations of eight, on a GPU's int8 tensor cores.

The arithmetic is that of `integers.py`. Each call expands the layer to folded bytes, rounds the
input, multiplies with `torch._int_mm`, and scales the sums. On CUDA the three steps around the
product are Triton's kernels. Here they are tensor operations, which serve to check it on a CPU.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.aquarius.lowbit.backends import integers, unpack
from discreta.aquarius.lowbit.backends.base import PackedLayer, output_side
from discreta.aquarius.lowbit.backends.operators import operator
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized

_ALIGNMENT = 32  # of every side of a product, which suits all of cuBLAS's int8 kernels


class Folded(NamedTuple):
    """A folded weight. Its depth runs over a kernel's taps, and in each over the channels."""

    codes: Tensor
    """uint8 [depth, outputs / 4]: code + 1 for four outputs, lowest bits first."""
    multipliers: Tensor
    """int8 [spans, outputs]. Spans are cut in torch's order, which has the channels first."""
    units: Tensor
    totals: Tensor
    """int32 [outputs]: the sum of each output's bytes, by which the zero level is taken off."""
    channels: int
    taps: int
    span: int


class IntegerLayer(PackedLayer):
    codes: Tensor
    multipliers: Tensor
    units: Tensor
    totals: Tensor

    def __init__(
        self, layer: Layer, weight: Quantized, fold: integers.Fold, dtype: torch.dtype
    ) -> None:
        super().__init__(layer)
        self.kernel_dtype = dtype
        self._sizes = [*self.shape[:2], fold.spans.length]
        if self.is_conv:
            self._sizes += [*self.kernel_size, *self.stride, *self.padding, *self.dilation]
        ordered = _aligned(weight.codes.movedim(1, -1).flatten(1).T)
        first, second, third, fourth = (ordered + 1).byte().unflatten(1, (-1, 4)).unbind(2)
        more = (0, ordered.shape[1] - self.shape[0])
        codes = first | second << 2 | third << 4 | fourth << 6
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("multipliers", F.pad(fold.spans.scales[0].T, more).char().contiguous())
        self.register_buffer("units", fold.units)
        self.register_buffer("totals", fold.as_bytes().sum(1, dtype=torch.int32))

    def compute(self, x: Tensor) -> Tensor:
        if self.is_conv and x.ndim == 3:
            return self.compute(x[None])[0]
        if x.shape[1 if self.is_conv else -1] != self.shape[1]:
            raise ValueError(
                f"a layer of {self.extra_repr()} cannot take the input {list(x.shape)}"
            )
        weight = self.codes, self.multipliers, self.units, self.totals
        return _w2a8(x, *weight, self.bias, self._sizes)


def _empty_output(
    x: Tensor,
    codes: Tensor,
    multipliers: Tensor,
    units: Tensor,
    totals: Tensor,
    bias: object,
    sizes: list[int],
) -> Tensor:
    if len(sizes) == 3:
        return x.new_empty(*x.shape[:-1], sizes[0])
    sides = map(output_side, x.shape[2:], *_geometry(sizes))
    return x.new_empty(x.shape[0], *sides, sizes[0]).permute(0, 3, 1, 2)


@operator(_empty_output)
def _w2a8(
    x: Tensor,
    codes: Tensor,
    multipliers: Tensor,
    units: Tensor,
    totals: Tensor,
    bias: Tensor | None,
    sizes: list[int],
) -> Tensor:
    """`sizes` are the outputs, the channels, the span, and then a convolution's geometry."""
    if not x.numel():
        return _empty_output(x, codes, multipliers, units, totals, bias, sizes)
    _, channels, span, *kernel = sizes[:5]
    weight = Folded(codes, multipliers, units, totals, channels, math.prod(kernel), span)
    with torch.cuda.device_of(x):  # Triton launches on the current device
        return _product(x, weight, bias, _geometry(sizes))


def _product(x: Tensor, weight: Folded, bias: Tensor | None, geometry: list[list[int]]) -> Tensor:
    expand, rounded, scaled = _expand, _rounded, _scaled
    if x.is_cuda:
        from discreta.aquarius.lowbit.backends.w2a8_cuda import expand, rounded, scaled

    channels = weight.channels
    is_conv = any(geometry)
    if is_conv:
        pixels = x.permute(0, 2, 3, 1)
        found = integers.round_images(pixels.flatten(1, 2), rounded)
        zeros = found.zeros[..., None].char()
        levels = _windows(found.levels.view(pixels.shape), zeros, *geometry)
        loud = found.loud_values.unflatten(1, pixels.shape[1:3])
        loud = _windows(loud, loud.new_zeros(()), *geometry)
    else:
        tokens = x.reshape(len(x) if x.ndim > 2 else x.numel() // channels, -1, channels)
        found = integers.round_tokens(tokens, rounded)
        levels = found.levels[:, None, :, None, None]
        loud = found.loud_values[:, None, :, None, None]

    sums = torch._int_mm(_aligned(levels.flatten(3).flatten(0, 2)), expand(weight).T)
    out = scaled(sums, found._replace(loud_values=loud), weight, bias, x.dtype)
    if is_conv:
        return out.permute(0, 3, 1, 2)
    out = out.view(len(tokens), -1, out.shape[-1])[:, : tokens.shape[1]]
    return out.contiguous().view(*x.shape[:-1], -1)


def _geometry(sizes: list[int]) -> list[list[int]]:
    """Return the kernel, the stride, the padding and the dilation."""
    return [sizes[start : start + 2] for start in (3, 5, 7, 9)]


def _windows(
    image: Tensor,
    border: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    """Return [B, H, W, C] as a view of each output's taps, [B, H', W', kernel H, kernel W, C]."""
    if any(padding):
        count, height, width, channels = image.shape
        down, across = padding
        padded = border.expand(count, height + 2 * down, width + 2 * across, channels).contiguous()
        padded[:, down : down + height, across : across + width] = image
        image = padded
    for axis, (taps, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 1):
        image = image.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
    return image.movedim(3, -1)


def _aligned(matrix: Tensor) -> Tensor:
    rows, columns = (-side % _ALIGNMENT for side in matrix.shape)
    return (F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix).contiguous()


def _expand(weight: Folded) -> Tensor:
    """Return the folded bytes, int8 [outputs, depth]."""
    codes = (weight.codes[..., None] >> torch.arange(0, 8, 2, dtype=torch.uint8) & 3).flatten(1)
    depth = torch.arange(len(codes)).clamp_max(weight.taps * weight.channels - 1)
    spans = (depth % weight.channels * weight.taps + depth // weight.channels) // weight.span
    return ((codes.char() - 1) * weight.multipliers[spans]).T.contiguous()


def _rounded(x: Tensor, ratio: float, range_axes: tuple[int, ...]) -> integers.Levels:
    """Tensor cores take signed bytes, so the levels and their zero are lower by 128."""
    found = integers.rounded(x, ratio, range_axes)
    return found._replace(levels=(found.levels ^ 128).char().contiguous(), zeros=found.zeros - 128)


def _scaled(
    sums: Tensor, x: integers.Levels, weight: Folded, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return the output [sets, H, W, N], from the sums and the windows of the loud values."""
    sets, height, width = x.loud_values.shape[:3]
    outputs = len(weight.units)
    sums = sums[: sets * height * width, :outputs].view(sets, -1, outputs)
    out = (sums - x.zeros.nan_to_num(0).int() * weight.totals) * x.scales
    depths = x.loud_channels + weight.channels * torch.arange(weight.taps)[:, None]
    columns = _expand(weight).T[depths.flatten(1), :outputs].float()
    out = (out + x.loud_values.flatten(3).flatten(1, 2) @ columns) * weight.units
    return (out if bias is None else out + bias).to(dtype).view(sets, height, width, outputs)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "its product is for CUDA and the CPU"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return "its kernels need a GPU of compute capability 8.0 or later"
    return unpack.obstacle(device, dtype)


def build(layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    fold = integers.fold(integers.in_spans(weight))
    if len(fold.spans.codes) == 1 and fold.is_faithful:
        return IntegerLayer(layer, weight, fold, dtype)
    return unpack.detour(layer, weight, dtype)
