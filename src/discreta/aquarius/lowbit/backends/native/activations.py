"""Activations rounded to bytes, which is the form in which the products take them."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.structs import CPU, pointer
from discreta.aquarius.lowbit.backends.operators import operator

_READ_AHEAD = 64  # the kernel reads whole vectors of columns
_MOMENTS = 6


class Rounded:
    """`x` [B, C, H, W] in 256 levels, after `norm` and SiLU if they are given.

    A range is one image's, or with `by_column` one pixel's, which suits 1 x 1 kernels alone.
    `overhang` is how many rows and columns a kernel may reach past the image.
    """

    def __init__(
        self,
        path: str,
        x: Tensor,
        by_column: bool,
        norm: nn.GroupNorm | nn.LayerNorm | None,
        silu: bool,
        overhang: list[int],
    ) -> None:
        gain = shift = None
        groups = 1
        epsilon = 0.0
        is_suited = not (silu and by_column)
        if norm is not None:
            gain = norm._parameters.get("weight")  # a step is short enough for getattr to show
            shift = norm._parameters.get("bias")
            epsilon = norm.eps
            if isinstance(norm, nn.GroupNorm):
                groups = norm.num_groups
            is_suited = is_suited and by_column == isinstance(norm, nn.LayerNorm)
            if gain is None or shift is None:
                raise ValueError("the native kernel needs a norm with a weight and a bias")
        if not is_suited:
            raise ValueError(f"the native kernel cannot round {list(x.shape)} after {norm}")
        self.shape = x.shape
        self.by_column = by_column
        self.overhang = overhang
        self.memory = _native_round(
            path, x, overhang, by_column, gain, shift, groups, epsilon, silu
        )
        self._source = x, norm, silu
        self._exact: Tensor | None = None

    def exact(self) -> Tensor:
        """Return the values before they were rounded."""
        if self._exact is None:
            x, norm, silu = self._source
            if isinstance(norm, nn.LayerNorm):
                x = norm(x.movedim(1, -1)).movedim(-1, 1)
            elif norm:
                x = norm(x)
            self._exact = nn.functional.silu(x) if silu else x
        return self._exact


class Layout(NamedTuple):
    """Where things lie in the memory of rounded activations, in bytes from its start."""

    levels: int
    scales: int
    zeros: int
    moments: int
    end: int
    sizes: tuple[int, int, int, int]
    """The images, the channels, the pixels, and the bytes from one channel to the next."""

    @classmethod
    def of(
        cls, images: int, channels: int, height: int, width: int, down: int, across: int
    ) -> Self:
        """`down` and `across` are the overhang."""
        columns = images * height * width
        margin = (down * width + across) // 64 * 64 + 2 * _READ_AHEAD
        stride = (columns + 63) // 128 * 128 + 64  # whole cache lines, and off a power of two
        scales = channels * stride + 2 * margin
        moments = scales + 8 * columns
        end = moments + 4 * images * channels * _MOMENTS
        sizes = (images, channels, height * width, stride)
        return cls(margin, scales, scales + 4 * columns, moments, end, sizes)

    def levels_struct(self) -> Any:
        """Return the kernel's struct, without its pointers."""
        return structs.Levels(None, None, None, *self.sizes)

    def place(self, levels: Any, start: Any) -> None:
        """Point the kernel's struct into memory that has this address."""
        levels.bytes = start + self.levels
        levels.scales = start + self.scales
        levels.zeros = start + self.zeros


def _empty_memory(path: str, x: Tensor, overhang: list[int], *_: object) -> Tensor:
    return torch.empty(Layout.of(*x.shape, *overhang).end, dtype=torch.uint8, device=CPU)


@operator(_empty_memory)
def _native_round(
    path: str,
    x: Tensor,
    overhang: list[int],
    by_column: bool,
    gain: Tensor | None,
    shift: Tensor | None,
    groups: int,
    epsilon: float,
    silu: bool,
) -> Tensor:
    shape = x.shape
    layout, blank = _plan(groups, epsilon, silu, *shape, *overhang)
    memory = torch.empty(layout.end, dtype=torch.uint8, device=CPU)
    start = memory.data_ptr()
    job = structs.Rounding.from_buffer_copy(blank)
    layout.place(job.out, start)
    job.x = pointer(x, *shape)
    job.moments = start + layout.moments
    if gain is not None:
        job.gain = pointer(gain, shape[1])
        job.shift = pointer(shift, shape[1])
    library.of_path(path).call("round_columns" if by_column else "round_images", job)
    return memory


@lru_cache(4096)
def _plan(groups: int, epsilon: float, silu: bool, *sizes: int) -> tuple[Layout, bytes]:
    """Return the layout for a shape and an overhang, and the kernel's struct without pointers."""
    shape = list(sizes[:-2])
    if min(shape) < 1 or shape[1] % groups or min(sizes) < 0:
        raise ValueError(f"the native kernel cannot round {shape} in {groups} groups")
    layout = Layout.of(*sizes)
    job = structs.Rounding(out=layout.levels_struct(), groups=groups, silu=silu, epsilon=epsilon)
    return layout, bytes(job)
