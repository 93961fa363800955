"""The teacher, rounded: which layers stay in 16 bits, and the codes of the others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from discreta.aquarius.config import Config
from discreta.aquarius.data.batches import CachedBatches, conditioning
from discreta.aquarius.diffusion.matching import picture_errors
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.calibration import round_in_order
from discreta.aquarius.lowbit.fitting import rounded
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.packed_file import CODES_PER_BYTE
from discreta.aquarius.lowbit.selection import swappable
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.storage.model_file import ModelFile
from discreta.console import note, progress
from discreta.errors import DiscretaError, first_few

_SCAN_BATCHES = 8
_SCAN_BATCH_SIZE = 2
_FRAGILE = 50  # times the mean harm of a weight, so that such layers hold 2% of the weights at most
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
    unet: Any, blueprint: Blueprint, batches: CachedBatches, config: Config
) -> ModelFile:
    """Return the low-bit file of `unet`, which has plain layers and is changed.

    Layers that are low-bit already keep their codes and scales.
    """
    settings = config.conversion
    kind = blueprint.mode, blueprint.group_size
    weights = blueprint.exact(unet.state_dict())
    layers = {name: layer for name, layer in blueprint.low_bit(unet).items() if name not in weights}
    if layers:
        harm = _harm(unet, layers, batches, config)
        if kept := _fragile(layers, harm, blueprint, settings.max_mb):
            low_bit = {name: m for name, m in blueprint.low_bit(unet).items() if name not in kept}
            count = len(low_bit) + len(kept)
            note(f"{len(kept)} of {count} layers stay in 16 bits: {first_few(kept)}")
            layers = {name: layer for name, layer in layers.items() if name not in kept}
            shapes = {name: list(layer.weight.shape) for name, layer in low_bit.items()}
            blueprint = replace(blueprint, layers=shapes)
    if layers and settings.calibration:
        x, timesteps, text = _inputs(batches, settings.calibration, 0, config, unet.device)
        twice = torch.cat([x, x]), torch.cat([timesteps, timesteps]), text.repeat(2)
        refitted = {name: layer for name, layer in swappable(unet).items() if name not in weights}
        with progress(None, "rounding", total=len(layers)) as bar:
            weights |= round_in_order(
                refitted, layers, lambda: adapter_of(unet).predict(unet, *twice), *kind, bar.update
            )
    else:
        weights |= {name: rounded(layer.weight, *kind) for name, layer in layers.items()}
    file = ModelFile.from_weights(blueprint, unet.state_dict())
    for name, weight in weights.items():
        file.store(name, weight)
    return file


def _inputs(
    batches: CachedBatches, count: int, draw: int, config: Config, device: torch.device
) -> tuple[Tensor, Tensor, Conditioning]:
    """Return the UNet's arguments for `count` noised pictures, all of the commonest size."""
    members = max(batches.data.buckets.values(), key=len)
    chosen = np.resize(np.random.default_rng([config.seed, draw]).permutation(members), count)
    batch = {k: v.to(device) for k, v in batches.load(2**40 + draw, chosen, slice(None)).items()}
    timesteps = batch["timesteps"]
    noisy, _ = config.diffusion.process.noised(batch["latents"].float(), batch["noise"], timesteps)
    return noisy, timesteps, conditioning(batch, config.text)


def _harm(
    unet: Any, layers: Mapping[str, Layer], batches: CachedBatches, config: Config
) -> dict[str, float]:
    """Estimate the squared error that rounding each layer alone would leave in a picture.

    The gradient of a random projection of the output gives every weight's share in one pass.
    """
    weights, harm = [layer.weight for layer in layers.values()], dict.fromkeys(layers, 0.0)
    kind, process = (config.model.mode, config.model.group_size), config.diffusion.process
    errors = [(w.detach() - rounded(w, *kind).dequantize()).half() for w in weights]
    for draw in progress(range(1, _SCAN_BATCHES + 1), "scanning for fragile layers"):
        inputs = _inputs(batches, _SCAN_BATCH_SIZE, draw, config, unet.device)
        output = adapter_of(unet).predict(unet, *inputs)
        output = picture_errors(process, output, inputs[1], config.teacher.steps)
        gradients = torch.autograd.grad(output, weights, torch.randn_like(output))
        for name, gradient, error in zip(layers, gradients, errors, strict=True):
            harm[name] += float((gradient * error).square().sum())
    return harm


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
