"""Activations rounded to bytes, which is the form in which the products take them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends import integers
from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.structs import CPU, pointer
from discreta.aquarius.lowbit.backends.operators import operator

Norm = nn.GroupNorm | nn.LayerNorm
BY_IMAGE = 0
"""The `run` of activations that have one range for each image, and not one for each token."""
_READ_AHEAD = 64  # the kernel reads whole vectors of columns
_MOMENTS = 6


class Rounded:
    """`x` [B, C, H, W] in 256 levels, after `norm`, `modulation` and SiLU if they are given.

    Two tensors count as one, joined along the channels. `modulation` is a gain and a shift, each
    [B or 1, C]. A range is one image's, or with `by_column` one pixel's, which suits 1 x 1 kernels
    alone. `overhang` is how many rows and columns a kernel may reach past the image. An image
    that is `doubled` counts as twice as high and wide, and has no `exact` values.
    """

    def __init__(
        self,
        path: str,
        x: Tensor | tuple[Tensor, Tensor],
        by_column: bool,
        norm: Norm | None,
        modulation: tuple[Tensor, Tensor] | None,
        silu: bool,
        overhang: list[int],
        doubled: bool = False,
    ) -> None:
        other = None
        if isinstance(x, tuple):
            x, other = x[0], x[1].contiguous()
        images, channels, height, width = x.shape
        if doubled:
            height, width = 2 * height, 2 * width
        self.shape = [images, channels + (0 if other is None else other.shape[1]), height, width]
        self.run = integers.RUN if by_column else BY_IMAGE
        self.overhang = overhang
        gain = shift = None
        groups = 1
        epsilon = 0.0
        if norm is None:
            is_suited = modulation is None
        else:
            is_suited = by_column == isinstance(norm, nn.LayerNorm)
            gain, shift = _affine(norm, modulation, self.shape[1])
            epsilon = norm.eps
            if isinstance(norm, nn.GroupNorm):
                groups = norm.num_groups
        if not is_suited or (silu and by_column):
            raise ValueError(f"the native kernel cannot round {self.shape} after {norm}")
        sizes = [*self.shape, *overhang, self.run]
        self.memory = rounded(
            path, x.contiguous(), other, sizes, gain, shift, groups, epsilon, silu
        )
        self._source = x, other, norm, gain, shift, silu
        self._exact: Tensor | None = None

    def exact(self) -> Tensor:
        """Return the values before they were rounded."""
        if self._exact is None:
            x, other, norm, gain, shift, silu = self._source
            if other is not None:
                x = torch.cat([x, other], 1)
            if isinstance(norm, nn.LayerNorm):
                x = F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=norm.eps).movedim(-1, 1)
            elif norm is not None:
                x = F.group_norm(x, norm.num_groups, eps=norm.eps)
            if gain is not None and shift is not None:
                x = x * gain[..., None, None] + shift[..., None, None]
            self._exact = F.silu(x) if silu else x
        return self._exact


def _affine(
    norm: Norm, modulation: tuple[Tensor, Tensor] | None, channels: int
) -> tuple[Tensor, Tensor]:
    """Return the gain and the shift that follow the standardising."""
    held = norm._parameters  # a step is short enough for getattr to show
    weight, bias = held.get("weight"), held.get("bias")
    gain = (
        torch.ones(channels, dtype=torch.float32, device=CPU) if weight is None else weight.float()
    )
    shift = torch.zeros_like(gain) if bias is None else bias.float()
    if modulation is None:
        return gain, shift
    return gain * modulation[0], shift * modulation[0] + modulation[1]


class Layout(NamedTuple):
    """Where things lie in the memory of rounded activations, in bytes from its start."""

    levels: int
    scales: int
    zeros: int
    loud: int
    moments: int
    loud_values: int
    end: int
    sizes: tuple[int, int, int, int, int]
    """The images, the channels, the pixels, the stride from channel to channel, and the run."""

    @classmethod
    def of(
        cls, images: int, channels: int, height: int, width: int, down: int, across: int, run: int
    ) -> Self:
        """`down` and `across` are the overhang."""
        pixels = height * width
        columns = images * pixels
        run = pixels if run == BY_IMAGE else run
        margin = (down * width + across) // 64 * 64 + 2 * _READ_AHEAD
        stride = (columns + 63) // 128 * 128 + 64  # whole cache lines, and off a power of two
        scales = channels * stride + 2 * margin
        loud = scales + 8 * columns
        moments = loud + 4 * (1 + integers.MOST_LOUD) * images * ((pixels + run - 1) // run)
        loud_values = moments + 4 * images * channels * _MOMENTS
        end = loud_values + 4 * min(integers.MOST_LOUD, channels // 2) * stride
        sizes = (images, channels, pixels, stride, run)
        return cls(margin, scales, scales + 4 * columns, loud, moments, loud_values, end, sizes)

    def levels_struct(self) -> Any:
        """Return the kernel's struct, without its pointers."""
        return structs.Levels(None, None, None, None, None, *self.sizes)

    def place(self, levels: Any, start: Any) -> None:
        """Point the kernel's struct into memory that has this address."""
        levels.bytes = start + self.levels
        levels.scales = start + self.scales
        levels.zeros = start + self.zeros
        levels.loud = start + self.loud
        levels.loud_values = start + self.loud_values


def _empty_memory(path: str, x: Tensor, other: object, sizes: Sequence[int], *_: object) -> Tensor:
    return torch.empty(Layout.of(*sizes).end, dtype=torch.uint8, device=CPU)


def _native_round(
    path: str,
    x: Tensor,
    other: Tensor | None,
    sizes: Sequence[int],
    gain: Tensor | None,
    shift: Tensor | None,
    groups: int,
    epsilon: float,
    silu: bool,
) -> Tensor:
    """Return the memory of `x` rounded. `sizes` are those of `Layout.of`.

    With three axes, `x` is [B, tokens, C]. With half the sides, it is doubled.
    `gain` and `shift` are [C] or [B or 1, C].
    """
    images, channels, height, width, _, _, run = sizes
    channels_last = x.ndim == 3
    layout, blank = _plan(groups, epsilon, silu, channels_last, *sizes)
    memory = torch.empty(layout.end, dtype=torch.uint8, device=CPU)
    start = memory.data_ptr()
    job = structs.Rounding.from_buffer_copy(blank)
    layout.place(job.out, start)
    job.moments = start + layout.moments
    if channels_last:
        job.x = pointer(x, images, height * width, channels)
    elif other is None and run == BY_IMAGE and [2 * n for n in x.shape[2:]] == [height, width]:
        job.half_width = width // 2
        job.x = pointer(x, images, channels, height // 2, width // 2)
    elif other is None:
        job.x = pointer(x, images, channels, height, width)
    else:
        job.split = x.shape[1]
        job.x = pointer(x, images, job.split, height, width)
        job.other = pointer(other, images, channels - job.split, height, width)
    if gain is not None and shift is not None:
        job.gain, job.gain_stride = structs.for_each_image(gain, images, channels)
        job.shift = pointer(shift, *gain.shape)
    library.of_path(path).call("round_images" if run == BY_IMAGE else "round_columns", job)
    return memory


rounded = operator(_empty_memory)(_native_round)


@lru_cache(4096)
def _plan(
    groups: int, epsilon: float, silu: bool, channels_last: bool, *sizes: int
) -> tuple[Layout, bytes]:
    """Return the layout, and the kernel's struct without pointers."""
    shape = list(sizes[:4])
    run = sizes[-1]
    runs = (1, integers.RUN) if channels_last else (BY_IMAGE, integers.RUN)
    if min(shape) < 1 or shape[1] % groups or min(sizes) < 0 or run not in runs:
        raise ValueError(f"the native kernel cannot round {shape} in {groups} groups")
    layout = Layout.of(*sizes)
    is_strict = run != integers.RUN or shape[2:] == [1, 1]
    job = structs.Rounding(
        out=layout.levels_struct(),
        split=shape[1],
        groups=groups,
        silu=silu,
        channels_last=channels_last,
        epsilon=epsilon,
        loud_ratio=integers.STRICT_RATIO if is_strict else integers.RATIO,
    )
    return layout, bytes(job)
