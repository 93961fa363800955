"""Which layers stay in 16 bits: those whose rounding does the most harm for their size."""

from collections.abc import Callable, Mapping

import numpy as np

from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.packed_file import CODES_PER_BYTE
from discreta.errors import DiscretaError

_SUSPECT = 2  # times the median harm of a byte, by plain rounding
_FRAGILE = 3  # times the same, by the rounding that is used
_LEFT_BY_CALIBRATION = 0.5  # of the harm of plain rounding, in a usual layer
_HEADER_BYTES = 8000
_HEADER_BYTES_A_TENSOR = 170


def fragile_layers(
    harms: Mapping[str, float],
    costs: Mapping[str, float],
    spare: float,
    fills: bool,
    trial: Callable[[list[str]], Mapping[str, float]] | None,
) -> list[str]:
    """Return layers that stand out, and cost at most `spare` bytes. With `fills`, any that fit.

    `harms` are those of plain rounding. Calibration removes nearly all of that from some layers,
    and nothing from others, so `trial` measures what it leaves in those that may matter.
    """
    rates = {name: harms[name] / costs[name] for name in harms}
    sizes = [costs[name] for name in rates]
    median = float(np.quantile([*rates.values()], 0.5, weights=sizes, method="inverted_cdf"))
    if trial:
        suspects = [n for n in rates if rates[n] > _SUSPECT * median and costs[n] <= spare]
        for name, harm in trial(suspects).items():
            rates[name] = harm / costs[name] / _LEFT_BY_CALIBRATION
    kept = []
    for name in sorted(rates, key=lambda name: -rates[name])[:-1]:
        if costs[name] <= spare and (fills or rates[name] > _FRAGILE * median):
            spare -= costs[name]
            kept.append(name)
    return kept


def spare_bytes(blueprint: Blueprint, max_mb: float) -> float:
    """Return what a file of `max_mb` has left with every layer low-bit, or refuse the size."""
    skeleton = blueprint.skeleton()
    layers, tensors = blueprint.low_bit(skeleton), skeleton.state_dict()
    header = _HEADER_BYTES + _HEADER_BYTES_A_TENSOR * (len(tensors) + 2 * len(layers))
    saved = sum(saving(layer, blueprint) for layer in layers.values())
    least = header + 2 * sum(tensor.numel() for tensor in tensors.values()) - saved
    if max_mb * 1e6 < least:
        raise DiscretaError(
            f"conversion.max_mb is {max_mb:g}, and this model needs {np.ceil(least / 1e4) / 100:g}"
        )
    return max_mb * 1e6 - least


def saving(layer: Layer, blueprint: Blueprint) -> float:
    """Return the bytes by which a layer is smaller low-bit than in 16 bits."""
    each = 1 / CODES_PER_BYTE[blueprint.mode] + 2 / blueprint.group_size
    return max(1, layer.weight.numel() * (2 - each))
