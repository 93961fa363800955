"""`int8`: integer convolutions and products on the CPU's vector instructions, through oneDNN.

The kernels take one weight scale for each output channel, so a group's own scale is folded
into its codes. Activations are scaled to uint8 at each call.
"""

import math
import platform
from functools import cache

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.base import PackedLayer, channels_last, output_side
from discreta.aquarius.lowbit.backends.operators import operator
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized

_CHUNK = 2**18  # activations scaled at a time, so that their float copy stays in the cache


@cache
def _weight_levels() -> int:
    """Without VNNI, two products are summed in 16 bits, which weights above 63 would overflow.

    oneDNN can be capped below what the CPU has, so its kernels are tried on the worst case.
    """
    for layer in (
        nn.Linear(256, 64, False, "meta"),
        nn.Conv2d(64, 64, 3, bias=False, device="meta"),
    ):
        shape = layer.weight.shape
        codes = torch.ones(shape, dtype=torch.int8)
        ones = Quantized(codes, torch.ones(shape[0], dtype=torch.float16), codes[0].numel())
        x = torch.ones((1, 64, 16, 16) if len(shape) == 4 else (64, 256), dtype=torch.float32)
        if (
            Int8Layer(layer, ones, 127, x.dtype).compute(x) / codes[0].numel() - 1
        ).abs().max() > 0.02:
            return 63
    return 127


class Int8Layer(PackedLayer):
    scales: Tensor
    zero_points: Tensor

    def __init__(self, layer: Layer, weight: Quantized, largest: int, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.kernel_dtype = dtype
        rows = weight.dequantize().flatten(1)
        scales = torch.maximum(rows.amax(1), -rows.amin(1)).clamp_min(1e-12) / largest
        levels = rows.div_(scales[:, None]).round_().to(torch.int8).view(self.shape)
        self.register_buffer("scales", scales)
        self.register_buffer("zero_points", torch.zeros(len(scales), dtype=torch.int64))
        self.opaque_bytes = levels.nbytes  # oneDNN's layout is no ordinary buffer
        if self.is_conv:
            geometry = (self.stride, self.padding, self.dilation, 1)
            self.packed = torch.ops.onednn.qconv_prepack(levels, scales, 1.0, 1, *geometry, None)
        else:
            self.packed = torch.ops.onednn.qlinear_prepack(levels, None)

    def compute(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        operands = (self.packed, self.scales, self.zero_points, bias)
        if not self.is_conv:
            return _int8_linear(x, *operands)
        geometry = (list(self.kernel_size), self.stride, self.padding, self.dilation)
        return _int8_conv(x, *operands, *geometry)


def _empty_rows(x: Tensor, packed: Tensor, scales: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(scales))


@operator(_empty_rows)
def _int8_linear(
    x: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor, bias: Tensor | None
) -> Tensor:
    operands = (*_to_uint8(x.contiguous()), packed, scales, zero_points, bias)
    return torch.ops.onednn.qlinear_pointwise(*operands, 1.0, 0, x.dtype, "none", [], "")


def _empty_images(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    bias: object,
    *geometry: list[int],
) -> Tensor:
    sides = map(output_side, x.shape[2:], *geometry)
    return x.new_empty(x.shape[0], *sides, len(scales)).permute(0, 3, 1, 2)


@operator(_empty_images)
def _int8_conv(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    bias: Tensor | None,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    operands = (*_to_uint8(channels_last(x)), packed, scales, zero_points, bias)
    output: tuple[object, ...] = (1.0, 0, x.dtype, "none", [], "")
    return torch.ops.onednn.qconv_pointwise(*operands, stride, padding, dilation, 1, *output)


def _to_uint8(x: Tensor) -> tuple[Tensor, float, int]:
    """Return levels, scale and zero point. A spare level at each end makes clamping needless."""
    low, high = (float(bound) for bound in torch.aminmax(_in_memory_order(x)))
    if not math.isfinite(high - low):
        return torch.ones_like(x, dtype=torch.uint8), math.nan, 1
    scale = max(max(high, 0) - min(low, 0), 1e-12) / 253
    zero_point = 1 + round(-min(low, 0) / scale)
    levels, offset = torch.empty_like(x, dtype=torch.uint8), torch.tensor(zero_point + 0.5)
    pieces = (_in_memory_order(t).split(_CHUNK) for t in (x, levels))
    for values, out in zip(*pieces, strict=True):
        out.copy_(torch.add(offset, values.float(), alpha=1 / scale))
    return levels, scale, zero_point


def _in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if device.type != "cpu" or not (is_x86 and torch.backends.mkldnn.is_available()):
        return "its kernels are oneDNN's, for x86 CPUs"
    if not torch.cpu._is_avx2_supported():
        return "its kernels need AVX2"
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()  # which heeds a cap
    if dtype == torch.float16 or (dtype == torch.bfloat16 and not has_bfloat16):
        return f"on this CPU its kernels cannot give {dtype}"
    return None


def build(layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    return Int8Layer(layer, weight, _weight_levels(), dtype)
