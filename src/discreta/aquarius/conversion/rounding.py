"""The teacher, rounded a layer at a time, with each finished layer kept on disk."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.fragile import fragile_layers, saving, spare_bytes
from discreta.aquarius.lowbit.backends import total_memory
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.calibration import Fitted, round_in_order, trial_harms
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.fitting import rounded
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized
from discreta.aquarius.lowbit.selection import swappable
from discreta.aquarius.lowbit.sensitivity import Sensitivity, Weigh, scan
from discreta.aquarius.storage.model_file import ModelFile
from discreta.console import note, progress
from discreta.errors import first_few
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.tensor_file import TensorFormat

LAYER = TensorFormat("discreta.aquarius.fitted_layer")
_FEWEST_SCANNED = 16
_MOST_TRIED = 192
_MOST_FRAGILE = 0.05  # of the weights
_SHARE_OF_MEMORY = 0.35
_MEMORY_ON_A_CPU = 2**33
_ALIVE_AT_ONCE = 10  # times the largest layer's inputs and outputs, in both models together


def round_teacher(
    model: nn.Module,
    blueprint: Blueprint,
    calls: Sequence[Call],
    config: Config,
    folder: Path,
    weigh: Weigh | None = None,
    further_roles: Collection[str] = (),
) -> ModelFile:
    """Return the low-bit file of `model`, which has plain layers and is changed.

    Layers that are low-bit already keep their codes and scales. Each layer that is finished is kept
    in `folder`, and a later call goes on from those.
    """
    kind = blueprint.mode, blueprint.group_size
    exact = blueprint.exact(model.state_dict())
    further = {}
    if further_roles and config.conversion.examples and not exact:
        usual = blueprint.low_bit(model)
        others = {name: layer for name, layer in swappable(model).items() if name not in usual}
        further = {n: m for n, m in others.items() if n.rpartition(".")[2] in further_roles}
        blueprint = _with_layers(blueprint, usual | further)
    layers = {name: m for name, m in blueprint.low_bit(model).items() if name not in exact}
    fitted = {}
    if layers:
        refitted = {name: m for name, m in swappable(model).items() if name not in exact} | layers
        chosen, found = _scan(model, refitted, calls, config, weigh)
        kept = _kept(model, layers, further, chosen, found, blueprint, config)
        if kept:
            note(f"{len(kept)} of {len(layers)} layers stay in 16 bits: {first_few(kept)}")
            layers = {name: layer for name, layer in layers.items() if name not in kept}
            blueprint = _with_layers(blueprint, blueprint.low_bit(model), but=kept)
    if layers and config.conversion.examples:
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


def _with_layers(
    blueprint: Blueprint, layers: Mapping[str, Layer], but: Collection[str] = ()
) -> Blueprint:
    shapes = {name: list(layer.weight.shape) for name, layer in layers.items() if name not in but}
    return replace(blueprint, layers=shapes)


def _kept(
    model: nn.Module,
    layers: Mapping[str, Layer],
    further: Collection[str],
    calls: Sequence[Call],
    found: Mapping[str, Sensitivity],
    blueprint: Blueprint,
    config: Config,
) -> list[str]:
    """Return the layers that stay in 16 bits. They also get the room that `further` ones free."""
    kind, settings = (blueprint.mode, blueprint.group_size), config.conversion
    harms = {name: found[name].harm(layer.weight, *kind) for name, layer in layers.items()}
    costs = {name: saving(layer, blueprint) for name, layer in layers.items()}
    if settings.max_mb:
        spare = spare_bytes(blueprint, settings.max_mb)
    else:
        spare = sum(cost * (1 if n in further else _MOST_FRAGILE) for n, cost in costs.items())

    def trial(names: list[str]) -> dict[str, float]:
        some = calls[: max(2, _MOST_TRIED // calls[0].rows)]
        tried = trial_harms(model, some, {name: found[name] for name in names}, *kind)
        return dict(progress(tried, "trying the fragile layers", total=len(names)))

    fills = settings.max_mb is not None
    return fragile_layers(harms, costs, spare, fills, trial if settings.examples else None)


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
    wanted = max(_FEWEST_SCANNED, config.conversion.examples)
    device = next(model.parameters()).device
    memory = _SHARE_OF_MEMORY * total_memory(device)
    if device.type != "cuda":
        memory = min(memory, _MEMORY_ON_A_CPU)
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
