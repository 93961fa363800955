"""Activations rounded to bytes, which is the form in which the products take them."""

from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.backends.native import structs
from discreta.aquarius.backends.native.library import Library
from discreta.aquarius.backends.native.structs import pointer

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
        norm: nn.GroupNorm | nn.LayerNorm | None = None,
        silu: bool = False,
        overhang: tuple[int, int] = (0, 0),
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
        margin, stride = (
            overhang[0] * width + overhang[1] + _READ_AHEAD,
            columns | 64,
        )  # off a power of two
        self._bytes = torch.empty(channels * stride + 2 * margin, dtype=torch.uint8, device="cpu")
        self._floats = torch.empty(
            2 * columns + images * channels * _MOMENTS, dtype=torch.float32, device="cpu"
        )
        scales, zeros, moments = (self._floats.data_ptr() + 4 * columns * i for i in range(3))
        self.levels: Any = structs.Levels(
            self._bytes.data_ptr() + margin, scales, zeros, images, channels, height * width, stride
        )
        job = structs.Rounding(pointer(x, *x.shape), None, None, moments, self.levels, groups, silu)
        if norm is not None:
            if norm.weight is None or norm.bias is None:
                raise ValueError("the native kernel needs a norm with a weight and a bias")
            job.gain, job.shift = pointer(norm.weight, channels), pointer(norm.bias, channels)
            job.epsilon = norm.eps
        library.call("round_columns" if by_column else "round_images", job)
