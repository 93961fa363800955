"""`unpack`: two bits a weight stay resident, and a layer is expanded for each dense product."""

import importlib.util
import os
import shutil
import threading

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.operators import operator
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized, as_groups, from_groups

_TOP_TWO_BITS = -0x3F3F3F40  # of each byte of an int32: 0xC0C0C0C0
_CHUNK_GROUPS = 2**13  # expanded at a time, so that the passes over them stay in the cache
_scratch = threading.local()


class UnpackLayer(PackedLayer):
    """A group's codes are cut into quarters, and byte i holds the i-th code of each quarter.

    Shifting a code to the top of its byte and masking the rest gives 64 times its value as an
    int8, and that can be done to four bytes at once.
    """

    words: Tensor
    scales: Tensor
    shifts: Tensor

    def __init__(self, layer: Layer, weight: Quantized) -> None:
        super().__init__(layer)
        self.group_size = weight.group_size
        codes = as_groups(weight.codes, weight.group_size).view(torch.uint8)
        codes = torch.nn.functional.pad(codes, (0, -self.group_size % 16)).bitwise_and_(3)
        first, second, third, fourth = codes.view(len(codes), 4, -1).unbind(1)
        packed = first << 6 | second << 4 | third << 2 | fourth
        self.register_buffer("words", packed.view(torch.int32)[:, None])
        self.register_buffer("scales", weight.scales[:, None])
        # As factors, because torch vectorises an integer product and not a shift.
        shifts = torch.tensor([1, 4, 16, 64], dtype=torch.int32, device=codes.device)
        self.register_buffer("shifts", shifts[:, None])

    def expand(self, dtype: torch.dtype) -> Tensor:
        """Return the dense weight, which is valid until the next layer is expanded."""
        if torch.compiler.is_compiling():  # a compiled graph owns the memory of its values
            groups = _unpack_groups(self.words, self.scales, self.shifts, self.group_size, dtype)
            return from_groups(groups, self.shape)
        groups = _buffer(len(self.words) * self.group_size, dtype, self.words.device)
        groups = groups.view(-1, self.group_size)
        _expand_into(groups, self.words, self.scales, self.shifts)
        return from_groups(groups, self.shape)

    def compute(self, x: Tensor) -> Tensor:
        weight = self.expand(x.dtype)
        if self.is_conv and self.shape[2:].numel() > 1:
            # For channels-last input torch would transpose the weight, which is the larger.
            return self.product(x.contiguous(), weight)
        return self.product(x, weight)


def _expand_into(groups: Tensor, words: Tensor, scales: Tensor, shifts: Tensor) -> None:
    scales = scales.to(groups.dtype).float() / 64
    for start in range(0, len(groups), _CHUNK_GROUPS):
        part = slice(start, start + _CHUNK_GROUPS)
        codes = (words[part] * shifts).bitwise_and_(_TOP_TWO_BITS)
        codes = codes.view(torch.int8).flatten(1)[:, : groups.shape[1]]
        groups[part].copy_(codes).mul_(scales[part])


def _empty_groups(
    words: Tensor, scales: Tensor, shifts: Tensor, group_size: int, dtype: torch.dtype
) -> Tensor:
    return words.new_empty(len(words), group_size, dtype=dtype)


@operator(_empty_groups)
def _unpack_groups(
    words: Tensor, scales: Tensor, shifts: Tensor, group_size: int, dtype: torch.dtype
) -> Tensor:
    groups = _empty_groups(words, scales, shifts, group_size, dtype)
    _expand_into(groups, words, scales, shifts)
    return groups


def _buffer(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return memory that all layers share: faulting in fresh pages costs more than expanding."""
    held: Tensor | None = getattr(_scratch, "tensor", None)
    if held is None or len(held) < count or (held.dtype, held.device) != (dtype, device):
        with torch.inference_mode(False):
            held = _scratch.tensor = torch.empty(count, dtype=dtype, device=device)
    return held[:count]


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "its CUDA kernel needs Triton, which comes with torch on Linux"
    # Triton looks for these when it builds a kernel's launcher.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if device.type == "cuda" and not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler for its CUDA kernel; install gcc, or name one in CC"
    return None


def build(layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    if weight.codes.is_cuda:
        from discreta.aquarius.lowbit.backends.unpack_cuda import CudaUnpackLayer  # imports Triton

        return CudaUnpackLayer(layer, weight)
    return UnpackLayer(layer, weight)


def detour(layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    """Return the stand-in for a layer that another backend's kernel cannot take."""
    built = build(layer, weight, dtype)
    built.is_detour = True
    return built
