"""Weights at two bits, in the order in which the products read them. See `csrc/product.h`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.aquarius.lowbit.backends import integers
from discreta.aquarius.lowbit.quantizer import Quantized

SPARE_SCALES = 16  # the kernel reads whole vectors of them
_USUAL_BLOCK = 1152  # the depth of a 3 x 3 kernel on 128 channels. A block may be 128 longer.


class Arrangement(NamedTuple):
    rows: int
    width: int
    block: int
    span: int
    passes: int
    is_folded: int


class Weights(NamedTuple):
    codes: Tensor
    scales: Tensor
    row_terms: Tensor
    """[2, rows]: each row's unit, and its sum in units."""
    arrangement: Arrangement


def arranged(weight: Quantized, can_fold: bool) -> Weights:
    """Return the weight, folded if the path can take that and the fold is faithful."""
    spans = integers.in_spans(weight)
    passes, rows, width = spans.codes.shape
    units = spans.codes.new_ones(rows, dtype=torch.float32)
    is_folded = False
    if can_fold and (fold := integers.fold(spans)).is_faithful:
        spans, units, is_folded = fold.spans, fold.units, True
    codes, scales, span = spans
    sums = (codes.unflatten(2, (-1, span)).sum(3, dtype=torch.int16) * scales.float()).sum((0, 2))

    # Eight bytes at a time: each digit is below 4, so nothing carries from one to the next.
    digits = codes.add(1).contiguous().view(torch.int64).view(passes, rows, -1, 4, 2).unbind(3)
    packed = digits[0].add(digits[1], alpha=4).add_(digits[2], alpha=16).add_(digits[3], alpha=64)
    blocks = max(1, -((128 - width) // _USUAL_BLOCK))
    block = -(-width // (128 * blocks)) * 128
    return Weights(
        _in_blocks(packed.flatten(2).view(torch.uint8), block // 4),
        F.pad(_in_blocks(scales, block // span), (0, SPARE_SCALES)),
        torch.stack([units, sums]),
        Arrangement(rows, width, block, span, passes, int(is_folded)),
    )


def _in_blocks(passes: Tensor, length: int) -> Tensor:
    return torch.cat([block.flatten() for rows in passes for block in rows.split(length, 1)])
