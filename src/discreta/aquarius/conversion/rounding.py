"""The teacher, rounded: which layers stay in 16 bits, and the codes of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from discreta.aquarius.config import Config
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.calibration import Fitted, round_in_order
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.fitting import rounded
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.packed_file import CODES_PER_BYTE
from discreta.aquarius.lowbit.quantizer import Quantized
from discreta.aquarius.lowbit.selection import swappable
from discreta.aquarius.lowbit.sensitivity import Sensitivity, Weigh, scan
from discreta.aquarius.storage.model_file import ModelFile
from discreta.console import note, progress
from discreta.errors import DiscretaError, first_few
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.tensor_file import TensorFormat

LAYER = TensorFormat("discreta.aquarius.fitted_layer")
_FEWEST_SCANNED = 16
_FRAGILE = 50  # times the mean harm of a weight, so that such layers hold 2% of the weights at most
_MEMORY_ON_A_CPU = 2**33
_ALIVE_AT_ONCE = 6  # times the largest layer's inputs and outputs, in both models together
_HEADER_BYTES = 8000
_HEADER_BYTES_A_TENSOR = 170


def spare_bytes(blueprint: Blueprint, max_mb: float) -> float:
    """Return what a file of `max_mb` has left with every layer low-bit, or refuse the size."""
    skeleton = blueprint.skeleton()
    layers, tensors = blueprint.low_bit(skeleton), skeleton.state_dict()
    header = _HEADER_BYTES + _HEADER_BYTES_A_TENSOR * (len(tensors) + 2 * len(layers))
    saved = sum(_saving(layer, blueprint) for layer in layers.values())
    least = header + 2 * sum(tensor.numel() for tensor in tensors.values()) - saved
    if max_mb * 1e6 < least:
        raise DiscretaError(
            f"conversion.max_mb is {max_mb:g}, and this model needs {np.ceil(least / 1e4) / 100:g}"
        )
    return max_mb * 1e6 - least


def round_teacher(
    model: nn.Module,
    blueprint: Blueprint,
    calls: Sequence[Call],
    config: Config,
    folder: Path,
    weigh: Weigh | None = None,
) -> ModelFile:
    """Return the low-bit file of `model`, which has plain layers and is changed.

    Layers that are low-bit already keep their codes and scales. Each layer that is finished is kept
    in `folder`, and a later call goes on from those.
    """
    kind = blueprint.mode, blueprint.group_size
    exact = blueprint.exact(model.state_dict())
    layers = {name: m for name, m in blueprint.low_bit(model).items() if name not in exact}
    fitted = {}
    if layers:
        refitted = {name: m for name, m in swappable(model).items() if name not in exact} | layers
        chosen, found = _scan(model, refitted, calls, config, weigh)
        harm = {name: found[name].harm(layer.weight, *kind) for name, layer in layers.items()}
        if kept := _fragile(layers, harm, blueprint, config.conversion.max_mb):
            low_bit = {name: m for name, m in blueprint.low_bit(model).items() if name not in kept}
            count = len(low_bit) + len(kept)
            note(f"{len(kept)} of {count} layers stay in 16 bits: {first_few(kept)}")
            layers = {name: layer for name, layer in layers.items() if name not in kept}
            shapes = {name: list(layer.weight.shape) for name, layer in low_bit.items()}
            blueprint = replace(blueprint, layers=shapes)
    if layers and config.conversion.calibration:
        folder.mkdir(parents=True, exist_ok=True)
        fitted = {name: folder / f"{i:05d}.safetensors" for i, name in enumerate(refitted)}
        earlier = partial(_restored, fitted, layers)
        finished = round_in_order(model, chosen, found, layers, *kind, earlier)
        for name, result in progress(finished, "rounding", total=len(refitted)):
            _keep(fitted[name], result)
    file = ModelFile.from_weights(blueprint, model.state_dict())
    for name, weight in exact.items():
        file.store(name, weight)
    for name, layer in layers.items():
        own = _restored(fitted, layers, name)
        file.store(name, own.weight if own else rounded(layer.weight, *kind))  # type: ignore[arg-type]
    return file


@borrowed_generators()
def _scan(
    model: nn.Module,
    layers: Mapping[str, Layer],
    calls: Sequence[Call],
    config: Config,
    weigh: Weigh | None,
) -> tuple[list[Call], dict[str, Sensitivity]]:
    """Return calls with `conversion.calibration` examples, if memory allows, and their scan."""
    seed_globals(config.seed, Stream.WEIGHTS)
    wanted = max(_FEWEST_SCANNED, config.conversion.calibration)
    device = next(model.parameters()).device
    memory = torch.cuda.mem_get_info(device)[1] / 3 if device.type == "cuda" else _MEMORY_ON_A_CPU
    chosen: list[Call] = []
    scanning = scan(model, layers, chosen, weigh)  # it reads the list as that grows
    with progress(None, "scanning the layers", total=wanted) as bar:
        for index in np.random.default_rng(config.seed).permutation(len(calls)):
            chosen.append(calls[int(index)])
            found = next(scanning)
            bar.update(chosen[-1].rows)
            if (rows := sum(call.rows for call in chosen)) >= wanted:
                break
            if _ALIVE_AT_ONCE * max(each.bytes_used for each in found.values()) > memory:
                note(f"the calibration has {rows} examples, as more would not fit the memory")
                break
    return chosen, found


def _keep(path: Path, fitted: Fitted) -> None:
    tensors = {} if fitted.bias is None else {"bias": fitted.bias}
    if isinstance(weight := fitted.weight, Quantized):
        tensors |= {"codes": weight.codes, "scales": weight.scales}
        LAYER.write(path, tensors, {"group_size": weight.group_size})
    else:
        LAYER.write(path, tensors | {"weight": weight}, {})


def _restored(paths: Mapping[str, Path], low_bit: Mapping[str, Layer], name: str) -> Fitted | None:
    """A GPU's scan is not exactly repeatable, so a kept layer may now be of the wrong kind."""
    if name not in paths or not paths[name].exists():
        return None
    tensors, header = LAYER.read(paths[name])
    if ("codes" in tensors) != (name in low_bit):
        return None
    if name not in low_bit:
        return Fitted(tensors["weight"], tensors.get("bias"))
    return Fitted(Quantized(tensors["codes"], tensors["scales"], **header), tensors.get("bias"))


def _fragile(
    layers: Mapping[str, Layer],
    harm: Mapping[str, float],
    blueprint: Blueprint,
    max_mb: float | None,
) -> list[str]:
    """Return the layers with the most harm for their size: those that stand out, or that fit."""
    costs = {name: _saving(layer, blueprint) for name, layer in layers.items()}
    worst_first = sorted(layers, key=lambda name: -harm[name] / costs[name])[:-1]
    if max_mb is None:
        limit = _FRAGILE * sum(harm.values()) / sum(costs.values())
        return [name for name in worst_first if harm[name] / costs[name] > limit]
    spare, kept = spare_bytes(blueprint, max_mb), []
    for name in worst_first:
        if costs[name] <= spare:
            spare -= costs[name]
            kept.append(name)
    return kept


def _saving(layer: Layer, blueprint: Blueprint) -> float:
    """Return the bytes by which a layer is smaller low-bit than in 16 bits."""
    each = 1 / CODES_PER_BYTE[blueprint.mode] + 2 / blueprint.group_size
    return max(1, layer.weight.numel() * (2 - each))
