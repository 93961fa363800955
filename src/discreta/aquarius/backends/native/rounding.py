"""Activations rounded to bytes, which is the form in which the products take them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.backends.native import structs
from discreta.aquarius.backends.native.library import Library
from discreta.aquarius.backends.native.structs import CPU, pointer

_READ_AHEAD = 64  # the kernel reads whole vectors of columns
_MOMENTS = 6


class Rounded:
    """`x` [B, C, H, W] in 256 levels, after `norm` and SiLU if they are given.

    A range is one image's, or with `by_column` one pixel's, which suits 1 x 1 kernels alone.
    `overhang` is how many rows and columns a kernel may reach past the image.
    """

    def __init__(
        self,
        library: Library,
        x: Tensor,
        by_column: bool,
        norm: nn.GroupNorm | nn.LayerNorm | None,
        silu: bool,
        overhang: list[int],
    ) -> None:
        images, channels, height, width = self.shape = x.shape
        groups = norm.num_groups if isinstance(norm, nn.GroupNorm) else 1
        unsuited = isinstance(norm, nn.GroupNorm if by_column else nn.LayerNorm)
        if (
            not x.numel()
            or channels % groups
            or unsuited
            or (silu and by_column)
            or min(overhang) < 0
        ):
            raise ValueError(f"the native kernel cannot round {list(x.shape)} after {norm}")
        self.by_column, self.overhang, columns = by_column, overhang, images * height * width
        self._source = x, norm, silu
        margin = (overhang[0] * width + overhang[1]) // 64 * 64 + 2 * _READ_AHEAD
        stride = -(-columns // 64) * 64 | 64  # whole cache lines, and off a power of two
        size = channels * stride + 2 * margin
        floats = 2 * columns + images * channels * _MOMENTS
        self._memory = torch.empty(size + 4 * floats, dtype=torch.uint8, device=CPU)
        start = self._memory.data_ptr()
        scales, zeros, moments = (
            start + size,
            start + size + 4 * columns,
            start + size + 8 * columns,
        )
        self.levels: Any = structs.Levels(
            start + margin, scales, zeros, images, channels, height * width, stride
        )
        job = structs.Rounding(pointer(x, *x.shape), None, None, moments, self.levels, groups, silu)
        if norm is not None:
            gain, shift = norm.weight, norm.bias
            if gain is None or shift is None:
                raise ValueError("the native kernel needs a norm with a weight and a bias")
            job.gain, job.shift = pointer(gain, channels), pointer(shift, channels)
            job.epsilon = norm.eps
        library.call("round_columns" if by_column else "round_images", job)

    @cached_property
    def exact(self) -> Tensor:
        """The values before they were rounded."""
        x, norm, silu = self._source
        if norm is not None:
            x = norm(x) if isinstance(norm, nn.GroupNorm) else norm(x.movedim(1, -1)).movedim(-1, 1)
        return nn.functional.silu(x) if silu else x
