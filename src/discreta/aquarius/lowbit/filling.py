"""Filling a model from a packed file, with a backend's layers in place of its own."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.backend_table import BACKENDS
from discreta.aquarius.lowbit.backends import unpack
from discreta.aquarius.lowbit.backends.base import HalfLayer, PackedLayer, WeightOutline
from discreta.aquarius.lowbit.layers import Layer, Projection, low_bit_layers, restore_layers
from discreta.aquarius.lowbit.packed_file import PackedFile, stored_tensors
from discreta.aquarius.lowbit.quantizer import Quantized
from discreta.aquarius.lowbit.selection import opened, swappable
from discreta.errors import DiscretaError, first_few

_HALF_ROUNDING = 2**-10


class Filler:
    """It remembers a model as it was built, and so can fill it again for another device."""

    def __init__(self, file: PackedFile, model: nn.Module, is_foreign: bool) -> None:
        with opened(model) as used:
            low_bit = file.blueprint.low_bit(model)
            used.update(low_bit.values())
        # Unknown code may cast its input to a weight's type, so its other layers stay torch's.
        replaced = low_bit if is_foreign else swappable(model) | low_bit
        self.is_foreign = is_foreign
        self.stored = [key for key in stored_tensors(model) if key in file.tensors]
        self.layers = {name: _hollow(layer) for name, layer in replaced.items()}
        self._low_bit = list(low_bit)
        self.low_bit_shapes = [self.layers[name].weight.shape for name in low_bit]
        self._tables = {k: t for k, t in model.named_buffers() if k not in file.tensors}
        if empty := [key for key, table in self._tables.items() if table.is_meta]:
            raise DiscretaError(
                f"no file holds {first_few(empty, 3)}, which the module computes when it is built; "
                "build it on a real device"
            )

    def fill(
        self,
        model: nn.Module,
        file: PackedFile,
        backend: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        hooks = {name: _hooks(model.get_submodule(name)) for name in self.layers}
        layers = {name: _hollow(layer) for name, layer in self.layers.items()}
        for name, layer in layers.items():
            if isinstance(old := model.get_submodule(name), Projection):
                old.release()
            model.set_submodule(name, layer)
        restore_layers(layer for n, layer in low_bit_layers(model).items() if n not in layers)
        self._assign_the_rest(model, file, device, dtype)
        for name, built in self.stand_ins(layers, file, backend, device, dtype):
            vars(built).update(hooks[name])
            built.keeps_layout = self.is_foreign and built.is_conv
            if not hasattr(built, "weight"):
                vars(built)["weight"] = WeightOutline(dtype, device, built.shape)
            model.set_submodule(name, built.eval())
        if detours := [name for name in self._low_bit if model.get_submodule(name).is_detour]:
            warnings.warn(
                f"the {backend} kernel cannot take these shapes or scales, so they are unpacked: "
                f"{first_few(detours)}",
                stacklevel=2,
            )

    def stand_ins(
        self,
        layers: Mapping[str, Layer],
        file: PackedFile,
        backend: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Iterator[tuple[str, PackedLayer]]:
        # Largest first, so that the largest temporaries come while little is resident.
        for name, layer in sorted(layers.items(), key=lambda item: -item[1].weight.numel()):
            if name in self._low_bit:
                weight = file.quantized(name, layer.weight.shape, device)
                yield name, _build(backend, layer, weight, dtype)
            else:
                yield name, HalfLayer(layer, file.unquantized(f"{name}.weight").to(device), dtype)

    def is_built(self, key: str) -> bool:
        """Whether this tensor is a weight that a stand-in holds, in its own form."""
        name, _, kind = key.rpartition(".")
        return kind == "weight" and name in self.layers

    def _assign_the_rest(
        self, model: nn.Module, file: PackedFile, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Replace each tensor that no stand-in takes. Those that were tied stay so."""
        values: dict[int, Tensor] = {}
        for key, old in chain(model.named_parameters(), model.named_buffers()):
            if not self.is_built(key) and (key in self.stored or key in self._tables):
                source = self._tables[key] if key in self._tables else file.unquantized(key)
                kind = dtype if source.is_floating_point() else source.dtype
                value = source.detach().to(device, kind, copy=True)
                is_parameter = isinstance(old, nn.Parameter)
                values[id(old)] = nn.Parameter(value, False) if is_parameter else value
        held = [
            (module, name, old)
            for module in model.modules()
            for name, old in (module._parameters | module._buffers).items()
        ]
        for module, name, tensor in held:
            if id(tensor) in values:
                setattr(module, name, values[id(tensor)])


def _build(backend: str, layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    """A kernel takes scales in fp16. Wider ones are rounded, unless they are out of its range."""
    if weight.scales.dtype != torch.float16 and backend not in ("dense", "unpack"):
        halves = weight.scales.half()
        if not (halves - weight.scales).norm() <= _HALF_ROUNDING * weight.scales.norm():
            return unpack.detour(layer, weight, dtype)
        weight = replace(weight, scales=halves)
    return BACKENDS[backend].module.build(layer, weight, dtype)


def _hooks(layer: nn.Module) -> dict[str, object]:
    """Return torch's tables of a layer's forward hooks. Handles refer to these very tables."""
    return {name: table for name, table in vars(layer).items() if name.startswith("_forward_")}


def _hollow(layer: Layer) -> Layer:
    """Return a copy of a layer with its parameters on the meta device, and without hooks."""
    if isinstance(layer, Projection):
        return nn.Linear(layer.in_features, layer.out_features, False, "meta").requires_grad_(False)
    twin = copy.copy(layer)
    vars(twin).update(_hooks(nn.Module()))
    twin._modules = {}
    twin._parameters = {
        name: None if value is None else nn.Parameter(value.detach().to("meta"), False)
        for name, value in layer._parameters.items()
    }
    return twin
