"""The group quantizer. Training and packing share it, so the packed model is the trained one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.errors import DiscretaError

MODES = ("ternary", "binary", "float")
USUAL_GROUP_SIZE = 128
_MIN_SCALE = 1e-8
_LATENT_ZERO = 1 / 32  # of the scale


@dataclass(frozen=True)
class Quantized:
    codes: Tensor
    """int8 in {-1, 0, 1}, in the weight's shape."""
    scales: Tensor
    """fp16, one for each group of the flattened weight."""
    group_size: int

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = as_groups(self.codes, self.group_size).to(dtype) * self.scales.to(dtype)[:, None]
        return from_groups(values, self.codes.shape)

    def latent_weight(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a weight of `dtype` that quantizes to these very codes and scales, to train on.

        The dequantized one does not: its zeros pull the mean down to about 70% of the scale, so
        the others have to be larger. Here the zeros are small and not zero. They make up for the
        rounding to `dtype`, and they keep this weight from being taken for a dequantized one.
        """
        codes = as_groups(self.codes, self.group_size)
        is_nonzero = codes != 0
        is_zero = as_groups(self.codes == 0, self.group_size) & is_nonzero.any(1, keepdim=True)
        nonzeros = is_nonzero.sum(1, keepdim=True)
        zeros = is_zero.sum(1, keepdim=True)
        scales = self.scales.float()[:, None]
        total = scales * (nonzeros + zeros)
        share = total - scales * zeros * _LATENT_ZERO

        # Each is rounded down, the first takes what that leaves, and the zeros take the rest.
        each = (share / nonzeros.clamp_min(1) * (1 - torch.finfo(dtype).eps)).to(dtype).float()
        first = (share - each * (nonzeros - 1)).to(dtype).float()
        rest = ((total - first - each * (nonzeros - 1)) / zeros.clamp_min(1)).abs()
        sizes = each.repeat(1, self.group_size)
        sizes.scatter_(1, is_nonzero.byte().argmax(1, keepdim=True), first)
        signs = 1 - 2 * (torch.arange(self.group_size, device=codes.device) % 2)
        weight = codes * torch.where(zeros > 0, sizes, scales) + is_zero * rest * signs
        return from_groups(weight, self.codes.shape).to(dtype)


@dataclass(frozen=True)
class Quantizer:
    """How a layer's latent weight becomes codes and scales. This one's scale is the mean of |w|."""

    mode: str
    group_size: int
    reads: ClassVar[tuple[str, ...]] = ("weight",)
    """The layer's parameters that its methods take."""

    def quantize(self, weight: Tensor, *learned: Tensor) -> Quantized:
        return quantize(weight, self.mode, self.group_size)

    def fake_quantize(self, weight: Tensor, *learned: Tensor) -> Tensor:
        """Return what `quantize` stands for, with a gradient."""
        return fake_quantize(weight, self.mode, self.group_size)

    def latent_weight(self, weight: Quantized, dtype: torch.dtype) -> Tensor:
        """Return a weight to train on, which quantizes to `weight`."""
        return weight.latent_weight(dtype)


def as_groups(weight: Tensor, group_size: int) -> Tensor:
    """Return [groups, group_size] in the weight's logical order, with zeros after its end."""
    flat, missing = weight.reshape(-1), -weight.numel() % group_size
    return (F.pad(flat, (0, missing)) if missing else flat).view(-1, group_size)


def from_groups(groups: Tensor, shape: torch.Size) -> Tensor:
    if groups.numel() != shape.numel():
        groups = groups.view(-1)[: shape.numel()]
    return groups.view(shape)


def quantize(weight: Tensor, mode: str = "ternary", group_size: int = 128) -> Quantized:
    """Return codes round(clamp(w/s, -1, 1)), or signs if binary, and scales s = mean|w|."""
    codes, scales = _codes_and_scales(weight.detach(), mode, group_size)
    return Quantized(from_groups(codes.to(torch.int8), weight.shape), scales.view(-1), group_size)


def fake_quantize(weight: Tensor, mode: str = "ternary", group_size: int = 128) -> Tensor:
    """Return the dequantized weight, through which the gradient passes unchanged."""
    if mode == "float":
        return weight
    codes, scales = _codes_and_scales(weight.detach(), mode, group_size)
    return straight_through(weight, from_groups(codes.mul_(scales), weight.shape).to(weight.dtype))


@torch.no_grad()
def quantized_together(
    weights: Sequence[Tensor], mode: str, group_size: int, dtype: torch.dtype
) -> list[Tensor]:
    """Return what `fake_quantize` gives for weights of whole groups, all in one go."""
    flat = torch.cat([weight.reshape(-1) for weight in weights])
    codes, scales = _codes_and_scales(flat, mode, group_size)
    pieces = codes.mul_(scales).to(dtype).view(-1).split([weight.numel() for weight in weights])
    return [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]


def straight_through(weight: Tensor, quantized: Tensor) -> Tensor:
    """Return `quantized`, whose gradient goes to `weight` unchanged."""
    return _StraightThrough.apply(weight, quantized)


def _codes_and_scales(weight: Tensor, mode: str, group_size: int) -> tuple[Tensor, Tensor]:
    if mode not in ("ternary", "binary") or group_size < 1:
        raise DiscretaError(f"cannot quantize in mode '{mode}' with groups of {group_size}")
    groups = as_groups(weight, group_size).float()
    work = groups.abs()
    means = work.mean(1, keepdim=True)
    if short := weight.numel() % group_size:
        means[-1] *= group_size / short
    scales = means.half()
    if mode == "binary":
        return torch.where(groups >= 0, 1.0, -1.0), scales
    # The floor is applied after rounding, because in fp16 it is zero.
    torch.div(groups, scales.float().clamp_min_(_MIN_SCALE), out=work)
    return work.clamp_(-1, 1).round_(), scales


class _StraightThrough(torch.autograd.Function):
    """Unlike w + (q - w).detach(), this gives exactly the quantized values."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, quantized: Tensor) -> Tensor:
        return quantized.view_as(quantized)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None
