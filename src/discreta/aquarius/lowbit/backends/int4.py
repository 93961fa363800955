"""`int4`: torch's fused kernel, which computes (code - 8)·scale inside the matrix product.

Codes 7, 8 and 9 with the stored scale represent a ternary weight without any division.
A convolution is im2col and the same product.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.aquarius.lowbit.backends import unpack
from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.operators import operator
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized

_MAX_ROWS = 2**19  # the CUDA kernel's grid has room for 2^20


class Int4Layer(PackedLayer):
    codes: Tensor
    scales_and_zeros: Tensor

    def __init__(self, layer: Layer, weight: Quantized, dtype: torch.dtype, group: int) -> None:
        super().__init__(layer)
        self.group = group
        self.kernel_dtype = dtype
        codes = weight.codes.flatten(1)
        outputs, inputs = codes.shape
        padding = (0, 0, 0, -outputs % 16)
        # A stored group may cross rows. The kernel's group divides both, so it never does.
        scales = weight.scales.repeat_interleave(weight.group_size // group)
        scales = F.pad(scales[: codes.numel() // group].view(outputs, -1), padding).T
        scales = scales if dtype == torch.float32 else scales.to(dtype)
        codes = F.pad(codes, padding).add_(8).view(torch.uint8)
        if codes.is_cuda:
            tiles = math.gcd(inputs, 128) // 16
            packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], tiles)
        else:
            packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        self.register_buffer("codes", packed)
        self.register_buffer("scales_and_zeros", torch.stack([scales, scales * 0], 2).contiguous())

    def compute(self, x: Tensor) -> Tensor:
        if self.is_conv:
            return self._linear(self._patches(x)).permute(0, 3, 1, 2)
        return self._linear(x)

    def _patches(self, x: Tensor) -> Tensor:
        """Return [B, H, W, C·kh·kw] with one copy; `F.unfold` would need a transpose after it."""
        if any(self.padding):
            x = F.pad(x, [side for side in reversed(self.padding) for _ in range(2)])
        for axis, size in enumerate(self.shape[2:]):
            gap = self.dilation[axis]
            x = x.unfold(2 + axis, (size - 1) * gap + 1, self.stride[axis])[..., ::gap]
        return x.permute(0, 2, 3, 1, 4, 5).flatten(3)

    def _linear(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        out = _int4_product(rows, self.codes, self.group, self.scales_and_zeros)[:, : self.shape[0]]
        out = out.contiguous() if self.bias is None else out + self.bias
        return out.unflatten(0, x.shape[:-1])


def _empty_rows(rows: Tensor, codes: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], scales_and_zeros.shape[1])


@operator(_empty_rows)
def _int4_product(rows: Tensor, codes: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """An operator of our own, because the compiler fails on torch's when it casts the scales."""
    kernel = torch._weight_int4pack_mm if rows.is_cuda else torch._weight_int4pack_mm_for_cpu
    scales = scales_and_zeros.to(rows.dtype)
    parts = [kernel(part, codes, group, scales) for part in rows.contiguous().split(_MAX_ROWS)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return "its kernel needs an Ampere GPU or a later one"
    if device.type == "cuda" and dtype != torch.bfloat16:
        return "its CUDA kernel computes in bfloat16 alone"
    return None if device.type in ("cpu", "cuda") else "its kernel is for the CPU and CUDA"


def build(layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    group = math.gcd(weight.codes[0].numel(), weight.group_size, 256)
    if group < 32:
        return unpack.detour(layer, weight, dtype)
    return Int4Layer(layer, weight, dtype, group)
