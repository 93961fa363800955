"""The codes and scales that come nearest to a trained weight."""

import torch
from torch import Tensor

from discreta.aquarius.lowbit.quantizer import Quantized, as_groups, from_groups, quantize
from discreta.aquarius.lowbit.scales import nearest_codes

_ALTERNATIONS = 4
_TINY = 1e-12
_RHOS = [0.06 * 15 ** (stage / 4) for stage in range(5)]
_STEPS_A_RHO = 10
_RELAXATION = 1.3


def rounded(weight: Tensor, mode: str, group_size: int) -> Quantized:
    """Return the nearest codes and scales, by turns the best codes and the best scales for them."""
    groups = as_groups(weight.detach().float(), group_size)
    scales = quantize(weight, mode, group_size).scales.float()[:, None]
    is_real = as_groups(torch.ones_like(weight, dtype=torch.float32), group_size)
    for _ in range(_ALTERNATIONS):
        codes, scales = _nearer(groups, scales, is_real, mode)
    return _quantized(codes, scales, weight.shape)


def rounded_for(weight: Tensor, gram: Tensor, mode: str, group_size: int) -> Quantized:
    """Return low-bit weights whose outputs are near `weight`'s, for inputs x with `gram` = xᵀx.

    This is the alternating direction method of multipliers (Boyd et al., 2011). Free weights keep
    the outputs, and are pulled ever harder towards their rounded form, until the two agree.
    """
    matrix, power = weight.flatten(1), gram.diagonal()
    importance = as_groups((power / power.mean()).expand_as(matrix), group_size)
    scales = rounded(weight, mode, group_size).scales.float()[:, None]
    low_bit, dual = matrix, torch.zeros_like(matrix)
    for rho in _RHOS:
        factor = torch.linalg.cholesky(gram.diagonal_scatter((1 + rho) * power))
        for _ in range(_STEPS_A_RHO):
            force = (low_bit - dual - matrix).mul_(rho * power)
            free = matrix + torch.cholesky_solve(force.T, factor).T
            aim = torch.lerp(low_bit, free, _RELAXATION).add_(dual)
            codes, scales = _nearer(as_groups(aim, group_size), scales, importance, mode)
            low_bit = from_groups(codes * scales, matrix.shape)
            dual = aim.sub_(low_bit)
        dual *= _RHOS[0] / _RHOS[1]
    return _quantized(codes, scales, weight.shape)


def _nearer(groups: Tensor, scales: Tensor, importance: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Return the nearest codes at `scales`, and the least-squares scales for those codes."""
    codes = nearest_codes(groups / scales.clamp_min(_TINY), mode)
    weighted = codes * importance
    total = torch.linalg.vecdot(weighted, codes).clamp_min(_TINY)
    return codes, (torch.linalg.vecdot(weighted, groups) / total)[:, None]


def _quantized(codes: Tensor, scales: Tensor, shape: torch.Size) -> Quantized:
    return Quantized(from_groups(codes, shape).to(torch.int8), scales[:, 0].half(), codes.shape[1])
