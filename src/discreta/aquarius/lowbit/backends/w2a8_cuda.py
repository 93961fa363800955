"""`w2a8` on CUDA: the steps around the product, each as `w2a8.py` states it, in Triton."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from discreta.aquarius.lowbit.backends import integers
from discreta.aquarius.lowbit.backends.w2a8 import Folded

_TILE = integers.MOST_LOUD  # so one tile holds all the loud channels
_TOKENS = 4
_CHANNELS = 256


@triton.jit
def _folded(
    codes: tl.tensor,
    multipliers: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return the bytes [TILE, TILE] at these depths, for the outputs from `first` on."""
    WIDTH, CHANNELS, TAPS, SPAN = SIZES[0], SIZES[1], SIZES[2], SIZES[3]
    depth = depth[:, None]
    is_real = depth < TAPS * CHANNELS
    quad = (first // 4 + tl.arange(0, TILE // 4))[None, :]
    packed = tl.load(codes + depth * (WIDTH // 4) + quad, is_real & (quad < WIDTH // 4), 0)
    digits = packed.to(tl.int32)[:, :, None] >> 2 * tl.arange(0, 4)[None, None, :] & 3
    span = (depth % CHANNELS * TAPS + depth // CHANNELS) // SPAN
    output = (first + tl.arange(0, TILE))[None, :]
    multiplier = tl.load(multipliers + span * WIDTH + output, is_real & (output < WIDTH), 0)
    return (tl.reshape(digits, (TILE, TILE)) - 1) * multiplier.to(tl.int32)


@triton.jit
def _expand(
    codes: tl.tensor,
    multipliers: tl.tensor,
    out: tl.tensor,
    DEPTH: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    depth = tl.program_id(0) * TILE + tl.arange(0, TILE)
    first = tl.program_id(1) * TILE
    output = (first + tl.arange(0, TILE))[None, :]
    values = _folded(codes, multipliers, depth, first, SIZES, TILE).to(tl.int8)
    inside = (depth[:, None] < DEPTH) & (output < SIZES[0])
    tl.store(out + output * DEPTH + depth[:, None], values, inside)


def expand(weight: Folded) -> Tensor:
    depth = len(weight.codes)
    out = weight.multipliers.new_empty(weight.multipliers.shape[1], depth)
    grid = triton.cdiv(depth, _TILE), triton.cdiv(len(out), _TILE)
    _expand[grid](weight.codes, weight.multipliers, out, depth, _sizes(weight), _TILE)
    return out


def _sizes(weight: Folded) -> tuple[int, ...]:
    return weight.multipliers.shape[1], weight.channels, weight.taps, weight.span


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Round half to even: beside 1.5 * 2**23, float32 has no digits for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _ranges(
    x: tl.tensor,
    is_loud: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write how far each token's quiet values reach below 0 and above it, or NaN."""
    token = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), count - 1).to(tl.int64)
    low = tl.zeros((TOKENS, BLOCK), tl.float32)
    high = tl.zeros((TOKENS, BLOCK), tl.float32)
    poison = tl.zeros((TOKENS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        channel = (start + tl.arange(0, BLOCK))[None, :]
        values = tl.load(x + token[:, None] * WIDTH + channel, channel < WIDTH, 0).to(tl.float32)
        loud = tl.load(is_loud + (token // run)[:, None] * WIDTH + channel, channel < WIDTH, 0)
        low = tl.minimum(low, tl.where(loud, 0, values))
        high = tl.maximum(high, tl.where(loud, 0, values))
        poison += values * 0
    tl.store(bounds + 2 * token, -tl.min(low, 1))
    tl.store(bounds + 2 * token + 1, tl.max(high, 1) + tl.sum(poison, 1))


@triton.jit
def _round(
    x: tl.tensor,
    is_loud: tl.tensor,
    loud_channels: tl.tensor,
    bounds: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    loud_values: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    sharing: tl.tensor,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`run` tokens share their loud channels, and `sharing` tokens their range."""
    token = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), count - 1).to(tl.int64)
    token = token[:, None]
    below = tl.load(bounds + 2 * (token // sharing))
    above = tl.load(bounds + 2 * (token // sharing) + 1)
    # `/` may be off in its last digit, and would round some values to another level than a CPU.
    step = tl.maximum(tl.div_rn(above, 255.0) + tl.div_rn(below, 255.0), 1e-30)
    zero = tl.minimum(_nearest(tl.div_rn(below, step)), 255.0)
    tl.store(scales + token // sharing, step + above * 0, token % sharing == 0)
    tl.store(zeros + token // sharing, zero - 128, token % sharing == 0)
    for start in range(0, WIDTH, BLOCK):
        channel = (start + tl.arange(0, BLOCK))[None, :]
        values = tl.load(x + token * WIDTH + channel, channel < WIDTH, 0).to(tl.float32)
        loud = tl.load(is_loud + token // run * WIDTH + channel, channel < WIDTH, 0)
        level = _nearest(tl.div_rn(tl.where(loud, 0, values), step) + zero)
        level = tl.minimum(tl.maximum(level, 0), 255) - 128
        tl.store(levels + token * WIDTH + channel, level.to(tl.int8), channel < WIDTH)
    place = tl.arange(0, TILE)[None, :]
    chosen = tl.load(loud_channels + token // run * PLACES + place, place < PLACES, 0)
    is_needed = tl.load(is_loud + token // run * WIDTH + chosen)
    kept = tl.load(x + token * WIDTH + chosen, is_needed, 0)
    tl.store(loud_values + token * PLACES + place, kept, place < PLACES)


def rounded(x: Tensor, ratio: float, range_axes: tuple[int, ...]) -> integers.Levels:
    x = x.contiguous()
    sets, run, width = x.shape
    peaks = torch.linalg.vector_norm(x, math.inf, 1, keepdim=True, dtype=torch.float32)
    is_loud, channels = integers.loudest(peaks, ratio)
    channels = channels.contiguous()
    places = channels.shape[2]
    count = sets * run
    grid = (triton.cdiv(count, _TOKENS),)
    bounds = peaks.new_empty(sets, run, 2)
    _ranges[grid](x, is_loud, bounds, count, run, width, _TOKENS, _CHANNELS)
    if 1 in range_axes:
        bounds = bounds.amax(1, keepdim=True)
    levels = torch.empty_like(x, dtype=torch.int8)
    scales, zeros = bounds.new_empty(2, sets, bounds.shape[1], 1)
    loud = x.new_empty(sets, run, places)
    tensors = x, is_loud, channels, bounds, levels, scales, zeros, loud
    sharing = run // bounds.shape[1]
    _round[grid](*tensors, count, run, sharing, width, places, _TILE, _TOKENS, _CHANNELS)
    return integers.Levels(levels, scales, zeros, channels, loud)


@triton.jit
def _scale(
    sums: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    loud_channels: tl.tensor,
    loud_values: tl.tensor,
    codes: tl.tensor,
    multipliers: tl.tensor,
    units: tl.tensor,
    totals: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    run: tl.tensor,
    across: tl.tensor,
    sharing: tl.tensor,
    OUTPUTS: tl.constexpr,
    SIZES: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a tile of one set, whose `run` outputs lie in lines of `across`."""
    tiles = tl.cdiv(run, TILE)
    own_set = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = (tl.program_id(0) % tiles * TILE + tl.arange(0, TILE))[:, None]
    first = tl.program_id(1) * TILE
    place = tl.arange(0, TILE)
    chosen = tl.load(loud_channels + own_set * PLACES + place, place < PLACES, 0).to(tl.int32)
    window = own_set * strides[0] + pixel // across * strides[1] + pixel % across * strides[2]
    is_held = (pixel < run) & (place[None, :] < PLACES)
    loud = tl.zeros((TILE, TILE), tl.float32)
    for tap in range(SIZES[2]):
        offset = tap // KERNEL_WIDTH * strides[3] + tap % KERNEL_WIDTH * strides[4]
        values = tl.load(loud_values + window + offset + place[None, :], is_held, 0).to(tl.float32)
        if tl.max(tl.abs(values)) > 0:  # most convolutions meet no loud channel
            weights = _folded(codes, multipliers, tap * SIZES[1] + chosen, first, SIZES, TILE)
            for _ in range(PARTS):
                part = (values.to(tl.int32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)
                loud = tl.dot(part, weights.to(tl.float32), loud, "tf32")
                values -= part

    token = own_set * run + pixel
    output = (first + tl.arange(0, TILE))[None, :]
    inside = (pixel < run) & (output < OUTPUTS)
    zero = tl.load(zeros + token // sharing, pixel < run, 0).to(tl.int32)
    total = tl.load(sums + token * SIZES[0] + output, inside, 0)
    total -= zero * tl.load(totals + output, output < OUTPUTS, 0)
    result = total.to(tl.float32) * tl.load(scales + token // sharing, pixel < run, 0) + loud
    result *= tl.load(units + output, output < OUTPUTS, 0)
    if bias is not None:
        result += tl.load(bias + output, output < OUTPUTS, 0).to(tl.float32)
    tl.store(out + token * OUTPUTS + output, result, inside)


def scaled(
    sums: Tensor, x: integers.Levels, weight: Folded, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    sets, height, width, _, kernel_width, places = x.loud_values.shape
    outputs = len(weight.units)
    run = height * width
    out = sums.new_empty(sets, height, width, outputs, dtype=dtype)
    # TF32 drops 13 of float32's digits. It holds a byte or a 16-bit float, and the rest in parts.
    parts = 3 if dtype == torch.float32 else 1
    layout = x.loud_values.stride()[:5], run, width, run // x.scales.shape[1]
    constants = outputs, _sizes(weight), kernel_width, places, parts, _TILE
    grid = sets * triton.cdiv(run, _TILE), triton.cdiv(outputs, _TILE)
    tensors = sums, *x[1:], *weight[:4], bias, out
    # With fewer warps, or left to choose its registers, the compiler spills.
    _scale[grid](*tensors, *layout, *constants, num_warps=8, maxnreg=168)
    return out
