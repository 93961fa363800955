"""`unpack` on CUDA: one Triton launch expands a layer, straight into channels-last order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.operators import operator
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized, as_groups

_WORDS_PER_PROGRAM = 512


@triton.jit
def _expand(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    word_count: tl.tensor,
    last_group: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    word = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    lane = tl.arange(0, 8)[None, :]
    inside = word < word_count
    codes = ((tl.load(words + word, inside, 0).to(tl.int32) >> (2 * lane)) & 3) - 1
    place = word * 8 + lane
    # The output runs (filter, tap, channel), while groups run (filter, channel, tap).
    if CHANNELS % 8 == 0 and 8 * TAPS <= GROUP:
        # A word's eight weights share a filter and a tap, and span at most two groups.
        row = word * 8 // CHANNELS
        first = (row // TAPS * CHANNELS + word * 8 % CHANNELS) * TAPS + row % TAPS
        group = tl.minimum(first // GROUP, last_group)
        this, following = (
            tl.load(scales + group),
            tl.load(scales + tl.minimum(group + 1, last_group)),
        )
        scale = tl.where(first % GROUP + lane * TAPS < GROUP, this, following)
    else:
        line = place // CHANNELS
        index = (line // TAPS * CHANNELS + place % CHANNELS) * TAPS + line % TAPS
        scale = tl.load(scales + tl.minimum(index // GROUP, last_group))
    tl.store(out + place, codes.to(tl.float32) * scale.to(tl.float32), inside)


def _empty_weights(words: Tensor, scales: Tensor, sizes: list[int], dtype: torch.dtype) -> Tensor:
    return words.new_empty(8 * len(words), dtype=dtype)


@operator(_empty_weights)
def _unpack_on_cuda(words: Tensor, scales: Tensor, sizes: list[int], dtype: torch.dtype) -> Tensor:
    """`sizes` are the input channels, the kernel's taps and the group size."""
    out = _empty_weights(words, scales, sizes, dtype)
    with torch.cuda.device_of(out):
        grid = (triton.cdiv(len(words), _WORDS_PER_PROGRAM),)
        _expand[grid](words, scales, out, len(words), len(scales) - 1, *sizes, _WORDS_PER_PROGRAM)
    return out


class CudaUnpackLayer(PackedLayer):
    """Codes are kept in the order of the output, eight to an int16."""

    words: Tensor
    scales: Tensor

    def __init__(self, layer: Layer, weight: Quantized) -> None:
        super().__init__(layer)
        self.group_size = weight.group_size
        ordered = weight.codes.permute(0, 2, 3, 1) if self.is_conv else weight.codes
        digits = as_groups(ordered + 1, 8).view(torch.uint8).view(-1, 4).unbind(1)
        packed = digits[0] | digits[1] << 2 | digits[2] << 4 | digits[3] << 6
        self.register_buffer("words", packed.view(torch.int16))
        self.register_buffer("scales", weight.scales)

    def expand(self, dtype: torch.dtype) -> Tensor:
        outputs, channels, *kernel = self.shape
        sizes = [channels, self.shape[2:].numel(), self.group_size]
        out = _unpack_on_cuda(self.words, self.scales, sizes, dtype)
        return out[: self.shape.numel()].view(outputs, *kernel, channels).movedim(-1, 1)

    def compute(self, x: Tensor) -> Tensor:
        return self.product(x, self.expand(x.dtype))
