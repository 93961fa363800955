"""Learned scales, for a model that starts from trained weights.

The mean of |w| suits weights that grow up ternary, and is a poor scale for any others. With learned
scales, a latent weight only chooses its code, and each group's scale is a parameter of its own.
"""

from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.lowbit.quantizer import Quantized, Quantizer, as_groups, from_groups

LOG_SCALES = "log_scales"
UNIT = 1 / 32
"""A latent weight of this size is the code 1. One learning rate then suits every parameter."""
_SPREAD = 0.45
_SMALLEST_SCALE = 1e-7


def nearest_codes(units: Tensor, mode: str) -> Tensor:
    """Return the codes, as floats, of weights that are given in units of their scale."""
    return torch.where(units >= 0, 1.0, -1.0) if mode == "binary" else units.clamp(-1, 1).round_()


def as_learned(weight: Quantized, mode: str) -> tuple[Tensor, Tensor]:
    """Return latent weights and the logarithms of scales that stand for `weight`.

    The weights are spread over their code's interval, so that some can change at the first step.
    """
    offsets = torch.empty_like(weight.codes, dtype=torch.float32).uniform_(-_SPREAD, _SPREAD)
    units = weight.codes * (0.5 + offsets) if mode == "binary" else weight.codes + offsets
    return units * UNIT, weight.scales.float().clamp_min(_SMALLEST_SCALE).log()


class LearnedScales(Quantizer):
    reads = ("weight", LOG_SCALES)

    def quantize(self, weight: Tensor, *learned: Tensor) -> Quantized:
        codes = nearest_codes(weight.detach() / UNIT, self.mode).to(torch.int8)
        return Quantized(codes, learned[0].detach().exp().half(), self.group_size)

    def fake_quantize(self, weight: Tensor, *learned: Tensor) -> Tensor:
        return _Scaled.apply(weight, *learned, self.mode, self.group_size)


class _Scaled(torch.autograd.Function):
    """Codes times scales. The gradient passes straight through the rounding to codes."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, log_scales: Tensor, mode: str, size: int) -> Tensor:
        scales = log_scales.exp().half().float()[:, None]
        values = nearest_codes(as_groups(weight, size) / UNIT, mode).mul_(scales)
        ctx.save_for_backward(values, scales)
        return from_groups(values, weight.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        values, scales = ctx.saved_tensors
        groups = as_groups(gradients[0], values.shape[1])
        of_scales = torch.linalg.vecdot(groups, values)
        return from_groups(groups * (scales / UNIT), gradients[0].shape), of_scales, None, None
