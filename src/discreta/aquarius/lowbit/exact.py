"""Weights that are ternary or binary already, and so must be kept and not rounded.

The quantizer would shrink ternary ones, because their zeros pull the mean of |w| down.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from discreta.aquarius.lowbit.quantizer import USUAL_GROUP_SIZE, Quantized, as_groups
from discreta.errors import DiscretaError, first_few

_ROUNDING = 1e-5  # by which float32 arithmetic may leave equal magnitudes apart
_SMALLEST_GROUP = 8
_LARGEST_TRIED = 256
_GLANCE = 4096  # weights, which are enough to tell an ordinary layer
_AT_ONCE = 2**17  # weights, which fit a core's cache
_LEAST_REPEATS = 3  # of a scale, on average; a layer with fewer is merely sparse


def exactly(weight: Tensor, mode: str, group_size: int) -> Quantized | None:
    """Return the codes and scales whose product is `weight`, if there are any."""
    found = None if weight.is_meta else lossless(weight, mode, group_size)
    return found and replace(found, scales=found.scales.half())


def lossless(weight: Tensor, mode: str, group_size: int) -> Quantized | None:
    """Return what `exactly` does, but with scales in float32, which may hold more than fp16."""
    flat = weight.detach().flatten()
    codes = torch.empty_like(flat, dtype=torch.int8)
    scales = []
    length = group_size * max(1, _AT_ONCE // group_size)
    for values, own in zip(flat.split(length), codes.split(length), strict=True):
        groups = as_groups(values.float(), group_size)
        largest = groups.abs().amax(1, keepdim=True)
        signs = groups.sign() if mode == "ternary" else torch.where(groups >= 0, 1.0, -1.0)
        excess = torch.addcmul(groups, signs, largest, value=-1).abs_().sub_(largest * _ROUNDING)
        if not excess.flatten()[: len(values)].max() <= 0:  # as NaN is not
            return None
        own.copy_(signs.flatten()[: len(values)])
        scales.append(largest[:, 0])
    return Quantized(codes.view(weight.shape), torch.cat(scales), group_size)


def group_sizes(weight: Tensor) -> set[int]:
    """Return the group sizes, up to the usual one, at which `weight` is ternary or binary."""
    before, after = _changes_of_scale(weight.float())
    if len(before) * _SMALLEST_GROUP > weight.numel():
        return set()
    sizes = torch.arange(_SMALLEST_GROUP, USUAL_GROUP_SIZE + 1)[:, None]
    return set(sizes[(before // sizes != after // sizes).all(1), 0].tolist())


def own_group_size(weights: Mapping[str, Tensor], mode: str, largest: int) -> int:
    """Return the largest group size, up to `largest`, that keeps the low-bit `weights` exactly."""
    candidates = {largest, *range(_SMALLEST_GROUP, min(largest, _LARGEST_TRIED + 1))}
    sizes = set(candidates)
    limiting = []
    for name, weight in weights.items():
        if weight.is_meta or not _repeats_its_scales(weight, mode):
            continue
        before, after = _changes_of_scale(weight)
        own = {n for n in candidates if _parts(before, after, n)}
        if own and not sizes <= own:
            sizes &= own
            limiting.append(name)
        if not sizes:
            raise DiscretaError(
                f"{first_few(limiting)} are {mode} already, and no one group size keeps the scales "
                f"of them all; leave {name} in full precision, as make_lowbit's `skip` does"
            )
    return max(sizes)


def _repeats_its_scales(weight: Tensor, mode: str) -> bool:
    for part in (weight.flatten()[:_GLANCE], weight):
        if _LEAST_REPEATS * len(_changes_of_scale(part)[0]) > part.count_nonzero():
            return False
    return mode == "ternary" or bool(weight.all())


def _changes_of_scale(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the places of the pairs of weights that differ in size, with only zeros between."""
    flat = weight.detach().flatten()
    places = flat.nonzero()[:, 0]
    magnitudes = flat[places].float().abs()
    differs = magnitudes.diff().abs() > _ROUNDING * magnitudes[1:]
    return places[:-1][differs], places[1:][differs]


def _parts(before: Tensor, after: Tensor, group_size: int) -> bool:
    """Whether groups of this size keep every pair of places apart."""
    pairs = ((before[:_GLANCE], after[:_GLANCE]), (before, after))
    return all((first // group_size != second // group_size).all() for first, second in pairs)
