"""Activations rounded to bytes, which is the form in which the products take them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.backends.native import library, structs
from discreta.aquarius.backends.native.structs import CPU, pointer
from discreta.aquarius.backends.operators import operator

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
        groups = norm.num_groups if isinstance(norm, nn.GroupNorm) else 1
        unsuited = isinstance(norm, nn.GroupNorm if by_column else nn.LayerNorm)
        if unsuited or (silu and by_column):
            raise ValueError(f"the native kernel cannot round {list(x.shape)} after {norm}")
        gain, shift, epsilon = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
        if norm and (gain is None or shift is None):
            raise ValueError("the native kernel needs a norm with a weight and a bias")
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


def levels_in(memory: Tensor, shape: Sequence[int], overhang: Sequence[int]) -> Any:
    """Return the struct that points to the levels, the scales and the zeros in `memory`."""
    images, channels, height, width = shape
    margin, stride, size = _layout(shape, overhang)
    start = pointer(memory, size, dtype=torch.uint8)
    assert start is not None
    scales = start + channels * stride + 2 * margin
    zeros = scales + 4 * images * height * width
    return structs.Levels(start + margin, scales, zeros, images, channels, height * width, stride)


def _layout(shape: Sequence[int], overhang: Sequence[int]) -> tuple[int, int, int]:
    """Return the bytes at each end of the levels, those of a channel, and those in all.

    After the levels come floats: a scale and a zero for each column, and room for the moments.
    """
    images, channels, height, width = shape
    columns = images * height * width
    margin = (overhang[0] * width + overhang[1]) // 64 * 64 + 2 * _READ_AHEAD
    stride = (columns + 63) // 128 * 128 + 64  # whole cache lines, and off a power of two
    floats = 2 * columns + images * channels * _MOMENTS
    return margin, stride, channels * stride + 2 * margin + 4 * floats


def _empty_memory(path: str, x: Tensor, overhang: list[int], *_: object) -> Tensor:
    return torch.empty(_layout(x.shape, overhang)[2], dtype=torch.uint8, device=CPU)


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
    if not x.numel() or shape[1] % groups or min(overhang) < 0:
        raise ValueError(f"the native kernel cannot round {list(shape)} in {groups} groups")
    memory = _empty_memory(path, x, overhang)
    levels = levels_in(memory, shape, overhang)
    job = structs.Rounding(
        pointer(x, *shape),
        pointer(gain, shape[1]),
        pointer(shift, shape[1]),
        2 * levels.zeros - levels.scales,  # the moments follow the zeros
        levels,
        groups,
        silu,
        epsilon,
    )
    library.of_path(path).call("round_columns" if by_column else "round_images", job)
    return memory
