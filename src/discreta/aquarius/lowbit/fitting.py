"""The codes and scales that come nearest to a trained weight."""

import torch
from torch import Tensor

from discreta.aquarius.lowbit.quantizer import Quantized, as_groups, from_groups, quantize
from discreta.aquarius.lowbit.scales import nearest_codes

_ALTERNATIONS = 4
_TINY = 1e-12
_FIRST_RHO = 0.05
_LAST_RHO = 0.9
_RELAXATION = 1.3


def rounded(weight: Tensor, mode: str, group_size: int) -> Quantized:
    """Return the nearest codes and scales, by turns the best codes and the best scales for them."""
    groups = as_groups(weight.detach().float(), group_size)
    scales = quantize(weight, mode, group_size).scales.float()[:, None]
    is_real = as_groups(torch.ones_like(weight, dtype=torch.float32), group_size)
    for _ in range(_ALTERNATIONS):
        codes, scales = _nearer(groups, scales, is_real, mode)
    return _quantized(codes, scales, weight.shape)


def block_size(size: int, largest: int) -> int:
    """Return the largest divisor of `size` up to `largest`."""
    return next(n for n in range(min(size, largest), 0, -1) if not size % n)


def diagonal_blocks(matrix: Tensor, largest: int) -> Tensor:
    """Return the equal blocks on a matrix's diagonal, as [blocks, size, size]."""
    size = block_size(len(matrix), largest)
    return torch.stack([matrix[i : i + size, i : i + size] for i in range(0, len(matrix), size)])


def rounded_for(
    weight: Tensor, inputs: Tensor, outputs: Tensor, mode: str, group_size: int, steps: float = 50
) -> Quantized:
    """Return low-bit weights whose error E has a small trace of `outputs` · E · `inputs` · Eᵀ.

    `inputs` is xᵀx, and `outputs` says what errors in the outputs cost, each as diagonal blocks.

    This is the alternating direction method of multipliers (Boyd et al., 2011). Free weights keep
    the outputs, and are pulled ever harder towards their rounded form, until the two agree.
    """
    matrix = weight.flatten(1)
    rows, columns = _Basis(outputs), _Basis(inputs)
    curvatures = torch.outer(rows.values, columns.values)
    importance = as_groups(torch.outer(rows.powers, columns.powers), group_size)
    scales = rounded(weight, mode, group_size).scales.float()[:, None]
    low_bit, dual = matrix, torch.zeros_like(matrix)
    growth = (_LAST_RHO / _FIRST_RHO) ** (1 / (round(steps) - 1))
    for step in range(round(steps)):
        rho = _FIRST_RHO * growth**step
        force = _between(rows.into, low_bit - dual - matrix, columns.into)
        free = _between(rows.back, force.div_(curvatures / rho + 1), columns.back).add_(matrix)
        aim = torch.lerp(low_bit, free, _RELAXATION).add_(dual)
        codes, scales = _nearer(as_groups(aim, group_size), scales, importance, mode)
        low_bit = from_groups(codes * scales, matrix.shape)
        dual = aim.sub_(low_bit).div_(growth)
    return _quantized(codes, scales, weight.shape)


class _Basis:
    """The eigenvectors of a block-diagonal matrix that is scaled to have ones on its diagonal."""

    def __init__(self, blocks: Tensor) -> None:
        roots = blocks.diagonal(dim1=1, dim2=2).sqrt()[:, :, None]
        values, vectors = torch.linalg.eigh(blocks / roots / roots.mT)
        self.values = values.flatten().clamp_min(0)
        self.powers = (roots / roots.mean()).flatten().square()
        self.into = (vectors * roots).mT.contiguous()
        self.back = (vectors / roots).contiguous()


def _between(left: Tensor, matrix: Tensor, right: Tensor) -> Tensor:
    """Return `left` · `matrix` · `right`ᵀ, of which the outer two are diagonal blocks."""
    half = (left @ matrix.reshape(*left.shape[:2], -1)).view(len(matrix), *right.shape[:2])
    return (half.transpose(0, 1) @ right.mT).transpose(0, 1).reshape(matrix.shape)


def _nearer(groups: Tensor, scales: Tensor, importance: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Return the nearest codes at `scales`, and the least-squares scales for those codes."""
    codes = nearest_codes(groups / scales.clamp_min(_TINY), mode)
    weighted = codes * importance
    total = torch.linalg.vecdot(weighted, codes).clamp_min(_TINY)
    return codes, (torch.linalg.vecdot(weighted, groups) / total)[:, None]


def _quantized(codes: Tensor, scales: Tensor, shape: torch.Size) -> Quantized:
    return Quantized(from_groups(codes, shape).to(torch.int8), scales[:, 0].half(), codes.shape[1])
