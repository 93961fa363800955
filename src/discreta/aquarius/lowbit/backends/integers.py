"""The arithmetic of 8-bit products, in plain tensor operations. Kernels are tested against it.

Nothing here reads a value back from the device, and every shape follows from the inputs' shapes.

**The fold.** A weight becomes the byte `code * round(127 * scale / largest)`, where `largest` is
the largest scale in its row. A whole row then adds up in int32, and is scaled once.

**Loud channels.** Activations are rounded to 256 levels. A few channels of a trained network are
far larger than the rest, and would take up the whole range, so they are set aside in float.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.aquarius.lowbit.quantizer import Quantized

MOST_LOUD = 64
RUN = 64
"""This many tokens of one image share their loud channels."""
RATIO = 1.5
STRICT_RATIO = 4.0
"""It holds where a loud channel costs more: under a wide kernel, or for one token's sake."""
_LARGEST_BYTE = 127
_LONGEST_FOLD = 2**31 // (255 * _LARGEST_BYTE)
_FOLD_TOLERANCE = 0.01


class Spans(NamedTuple):
    """A weight whose rows are cut into spans of one length, each with one scale.

    Usually a span divides both the group and the row. If no useful length does, a span may meet
    several groups. The weight is then the sum of several passes, each with one group's codes.
    """

    codes: Tensor
    """int8 [passes, rows, width]. Zeros fill a row up to whole spans, and to a multiple of 64."""
    scales: Tensor
    """fp16 [passes, rows, width / length]."""
    length: int


def in_spans(weight: Quantized) -> Spans:
    codes = weight.codes.flatten(1)
    rows, depth = codes.shape
    group = weight.group_size
    length = math.gcd(depth, group, 128)
    passes = 1
    if length < 16:
        length = min(max(1 << group.bit_length() - 1, 16), 128)
        passes = math.ceil((length - 1) / group) + 1
    if padding := -depth % max(length, 64):
        codes = F.pad(codes, (0, padding))

    def steps(*bounds: int) -> Tensor:
        return torch.arange(*bounds, device=codes.device)

    row_starts = steps(rows)[:, None] * depth
    starts = row_starts + steps(0, depth + padding, length)
    ends = torch.minimum(starts + length, row_starts + depth)
    groups = starts // group + steps(passes)[:, None, None]
    is_met = torch.maximum(groups * group, starts) < ends
    scales = weight.scales[groups.clamp_max(len(weight.scales) - 1)] * is_met
    if passes == 1:
        return Spans(codes[None], scales, length)
    owners = ((starts[..., None] + steps(length)) // group).flatten(1)
    return Spans(codes * (owners == groups.repeat_interleave(length, 2)), scales, length)


class Fold(NamedTuple):
    spans: Spans
    """Its scales are whole numbers up to 127."""
    units: Tensor
    """float32 [rows]: what a byte of 1 stands for."""
    is_faithful: Tensor
    """Whether the sums fit int32, and the scales moved by at most 1% in the root mean square.

    A small scale counts as much as a large one, as it may well meet large activations.
    """

    def as_bytes(self) -> Tensor:
        """Return the weight in units, as int8 [rows, width]."""
        codes, scales, length = self.spans
        return (codes * scales.to(torch.int8).repeat_interleave(length, 2)).sum(0, dtype=torch.int8)


def fold(spans: Spans) -> Fold:
    scales = spans.scales.float()
    units = scales.abs().amax((0, 2)).clamp_min(1e-30) / _LARGEST_BYTE
    wanted = scales / units[:, None]
    multipliers = wanted.round()
    is_used = scales != 0
    moved = torch.where(is_used, multipliers / wanted - 1, 0).square().sum()
    fits = spans.codes.shape[2] <= _LONGEST_FOLD
    is_faithful = (moved <= _FOLD_TOLERANCE**2 * is_used.sum()) & fits
    return Fold(spans._replace(scales=multipliers.half()), units, is_faithful)


class Levels(NamedTuple):
    """Rounded activations [sets, tokens, channels]. A set's tokens share their loud channels."""

    levels: Tensor
    """uint8. A loud channel is at the zero level."""
    scales: Tensor
    """float32 [sets, tokens or 1, 1]. It is NaN where the input was not finite."""
    zeros: Tensor
    """Like `scales`. A level stands for (level - zero) * scale."""
    loud_channels: Tensor
    """int64 [sets, 1, places]."""
    loud_values: Tensor
    """float32 [sets, tokens, places], with zeros in the places that no loud channel needs."""

    def values(self) -> Tensor:
        quiet = (self.levels - self.zeros) * self.scales
        return quiet.scatter_add(
            2, self.loud_channels.expand_as(self.loud_values), self.loud_values
        )


def loudest(peaks: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """Return a mask of the loud channels, and the channels that have a place, from their peaks.

    A channel is loud if its peak is over `ratio` times that of the first without a place.
    """
    places = min(MOST_LOUD, peaks.shape[2] // 2)
    peaks = peaks.nan_to_num(0)
    highest, channels = peaks.topk(places + 1)
    return peaks > ratio * highest[..., places:], channels[..., :places]


def rounded(x: Tensor, ratio: float, range_axes: tuple[int, ...]) -> Levels:
    x = x.float()
    is_loud, channels = loudest(x.abs().amax(1, keepdim=True), ratio)
    loud_values = torch.where(is_loud, x, 0).take_along_dim(channels, 2)

    quiet = torch.where(is_loud, 0, x)
    low = quiet.amin(range_axes, keepdim=True).clamp_max(0)
    high = quiet.amax(range_axes, keepdim=True).clamp_min(0)
    step = (high / 255 - low / 255).clamp_min(1e-30)
    zeros = (-low / step).round().clamp_max(255)
    levels = (quiet / step + zeros).round().nan_to_num(0).clamp(0, 255).to(torch.uint8)
    poison = (x * 0).sum(range_axes, keepdim=True)
    return Levels(levels, step + poison, zeros, channels, loud_values)


Rounding = Callable[[Tensor, float, tuple[int, ...]], Levels]
"""`rounded`, or a kernel that does the same."""


def round_tokens(x: Tensor, rounding: Rounding = rounded) -> Levels:
    """Round a Linear's input [images, tokens, C], with a range for each token.

    The sets are each image's runs of tokens, the last of which is filled up with zeros.
    """
    _, tokens, channels = x.shape
    if tokens == 1:
        return rounding(x, STRICT_RATIO, (2,))
    return rounding(F.pad(x, (0, 0, 0, -tokens % RUN)).reshape(-1, RUN, channels), RATIO, (2,))


def round_images(x: Tensor, rounding: Rounding = rounded) -> Levels:
    """Round a convolution's input [images, pixels, C]. An image is a set, and has one range."""
    return rounding(x, STRICT_RATIO, (1, 2))
