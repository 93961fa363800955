"""`import`: packing, without loss, a pipeline whose denoiser is ternary or binary already."""

import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.exact import group_sizes, lossless
from discreta.aquarius.lowbit.packed_file import stored_tensors
from discreta.aquarius.lowbit.quantizer import USUAL_GROUP_SIZE, Quantized
from discreta.aquarius.lowbit.selection import swappable
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.stock import StockPipeline
from discreta.aquarius.storage.weight_files import Weights
from discreta.console import progress, warn
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike, filling, unused_folder
from discreta.hub import is_hub_id

_LEAST_SHARE = 0.05  # of the weights; a float model too may have a constant layer
_GLANCE_ROWS = 4
_GLANCE_WEIGHTS = 4096


def import_pipeline(source: PathLike, out: PathLike) -> Path:
    """Write the new folder `out`: the pipeline `source`, a folder or a hub id, packed.

    Its denoiser must be ternary or binary already. No value changes.
    """
    folder = unused_folder(out)
    pipeline = StockPipeline.find(source)
    if pipeline.is_packed:
        raise DiscretaError(f"{source} is packed already, and opens in sample and serve as it is")
    file = _packed(pipeline)
    if is_hub_id(source):
        file = replace(file, training={"source": source})
    with filling(folder) as scratch:
        pipeline.write(file, scratch)
    return folder


def _packed(pipeline: StockPipeline) -> ModelFile:
    blueprint = pipeline.blueprint()
    weights = pipeline.weights(pipeline.denoiser)
    model = blueprint.skeleton()
    shapes = {key: tensor.shape for key, tensor in stored_tensors(model).items()}
    if wrong := [k for k in shapes if k not in weights or weights.outline(k).shape != shapes[k]]:
        raise DiscretaError(
            f"{pipeline.name}: the weights of its {pipeline.denoiser} do not fit its config: "
            f"{first_few(wrong, 3)} are missing or misshapen"
        )
    sizes = {name: _glance(weights, f"{name}.weight") for name in swappable(model)}
    counts = {name: shapes[f"{name}.weight"].numel() for name in sizes}
    least = _LEAST_SHARE * sum(counts.values())
    if sum(counts[name] for name in sizes if sizes[name]) < least:
        raise _not_low_bit(pipeline)
    if unused := sorted(weights.keys() - model.state_dict().keys()):
        warn(f"left out {first_few(unused, 3)}, for which the model has no place")

    layers: dict[str, list[int]] = {}
    group_size = _best_group_size(sizes, counts)
    file = ModelFile(Blueprint(blueprint.family, blueprint.config, "ternary", group_size), {})
    is_binary = True
    live = 0
    for key in progress(shapes, f"packing the {pipeline.denoiser}"):
        name = key.removesuffix(".weight")
        tensor = weights[key]
        found = group_size in sizes.get(name, ()) and lossless(tensor, "ternary", group_size)
        if not found:
            file.keep(key, tensor)
            continue
        file.store(name, found)
        layers[name] = list(tensor.shape)
        live += counts[name] if found.scales.any() else 0
        is_binary = is_binary and _is_binary(found)
    if live < least:
        raise _not_low_bit(pipeline)
    file = replace(file, blueprint=replace(file.blueprint, layers=layers))
    return _as_binary(file) if is_binary else file


def _glance(weights: Weights, key: str) -> set[int]:
    """Return the group sizes at which a layer's first rows are low-bit."""
    row = weights.rows(key, slice(1)).numel()
    return group_sizes(weights.rows(key, slice(max(_GLANCE_ROWS, _GLANCE_WEIGHTS // row))))


def _best_group_size(sizes: dict[str, set[int]], counts: dict[str, int]) -> int:
    """Return the size that saves most. A file has one, and a layer that lacks it stays dense."""
    saved: Counter[int] = Counter()
    for name, fitting in sizes.items():
        for size in fitting:
            saved[size] += counts[name] * (16 - 1.6 - 16 / size)  # type: ignore[assignment]
    return max(saved, key=saved.__getitem__, default=USUAL_GROUP_SIZE)


def _is_binary(weight: Quantized) -> bool:
    """Whether zeros come only in whole groups, which a scale of zero stands for."""
    sizes = torch.full(weight.scales.shape, weight.group_size)
    sizes[-1] -= -weight.codes.numel() % weight.group_size
    return bool(weight.codes.count_nonzero() == sizes[weight.scales != 0].sum())


def _as_binary(ternary: ModelFile) -> ModelFile:
    file = replace(ternary, blueprint=replace(ternary.blueprint, mode="binary"))
    for name, shape in (file.blueprint.layers or {}).items():
        file.store(name, ternary.quantized(name, torch.Size(shape), torch.device("cpu")))
    return file


def _not_low_bit(pipeline: StockPipeline) -> DiscretaError:
    return DiscretaError(
        f"{pipeline.name}: its {pipeline.denoiser} is not ternary or binary, so there is nothing "
        "to import. To make it so, use: "
        f"discreta aquarius convert {shlex.quote(pipeline.name)} --out RUN"
    )
