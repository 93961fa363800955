"""Filling a model from a packed file, with a backend's layers in place of its own."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from discreta.aquarius import backends
from discreta.aquarius.backends import low_rank
from discreta.aquarius.backends.base import HalfLayer, PackedLayer
from discreta.aquarius.lowbit.layers import Layer, low_bit_layers
from discreta.aquarius.lowbit.selection import swappable
from discreta.aquarius.storage.model_file import ModelFile, stored_tensors
from discreta.console import note, warn
from discreta.errors import DiscretaError, first_few

Adapter = dict[str, tuple[Tensor, Tensor]]  # a LoRA: each layer's factors, `down` and `up`


class Loaded:
    """What a packed model keeps beside its layers, so that it can be moved and saved.

    `file` is the source of truth. A backend's layout fits one device and type alone, so moving
    the model builds its layers anew.
    """

    backend: str
    """The backend in use, which is never "auto"."""
    device: torch.device
    dtype: torch.dtype
    """The type that the model computes in."""

    def __init__(self, file: ModelFile, model: nn.Module, is_foreign: bool) -> None:
        self.file, self.is_foreign, self.backend = file, is_foreign, ""
        low_bit, plain = file.blueprint.low_bit(model), swappable(model)
        self.adaptable = {name: layer.weight.shape for name, layer in plain.items()}
        self.adapters: dict[str, Adapter] = {}
        self.active: dict[str, float] = {}
        self.adaptations = 0
        # Unknown code may cast its input to a weight's type, so its other layers stay torch's.
        replaced = low_bit if is_foreign else plain | low_bit
        self._layers = {name: _hollow(layer) for name, layer in replaced.items()}
        self._low_bit, self._stored = list(low_bit), list(stored_tensors(model))
        self._tables = {k: t for k, t in model.named_buffers() if k not in file.tensors}
        if empty := [key for key, table in self._tables.items() if table.is_meta]:
            raise DiscretaError(
                f"no file holds {first_few(empty, 3)}, which the module computes when it is built; "
                "build it on a real device"
            )

    def fill(
        self, model: nn.Module, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        usual = torch.float32 if self.is_foreign else None
        choice = backends.choose(backend, self.file.mode, device, dtype, usual)
        if backend == "auto":
            kind = str(choice.dtype).removeprefix("torch.")
            remark = f" ({choice.remark})" if choice.remark else ""
            note(f"backend: {choice.name}, in {kind} on {device}{remark}")
        self._restore_blocks(model)
        self.backend, self.device, self.dtype = choice.name, device, choice.dtype
        self._request = backend, dtype
        layers = {name: _hollow(layer) for name, layer in self._layers.items()}
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        self._assign_the_rest(model)
        for name, built in self._stand_ins(layers):
            if self.is_foreign:
                _blend_in(built, self.dtype, device)
            model.set_submodule(name, built.eval())
        if detours := [name for name in self._low_bit if model.get_submodule(name).is_detour]:
            warn(
                f"the {self.backend} kernel cannot take these shapes, so they are unpacked: "
                f"{first_few(detours)}"
            )
        self.adapt(model, self.adapters, self.active)

    def adapt(self, model: Any, adapters: dict[str, Adapter], active: dict[str, float]) -> None:
        """Keep these LoRAs, and give each layer the weighted sum of the `active` ones."""
        self._restore_blocks(model)
        low_rank.detach_all(model)
        self.adapters, self.active, self.adaptations = adapters, active, self.adaptations + 1
        for name in {name for key in active for name in adapters[key]}:
            terms = [(*adapters[key][name], active[key]) for key in active if name in adapters[key]]
            down = torch.cat([down for down, _, _ in terms])
            up = torch.cat([up * weight for _, up, weight in terms], 1)
            factors = (factor.to(self.device, self.dtype) for factor in (down, up))
            low_rank.attach(model.get_submodule(name), *factors)
        self.accelerate(model)

    def accelerate(self, model: nn.Module) -> None:
        """Give the model, or its VAE's decoder, the backend's own blocks if it has any."""
        if fuse := backends.BACKENDS[self.backend].fuse:
            fuse(model)

    def move(self, model: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Serve `.to`, `.cuda`, `.half` and the like, in place of `nn.Module._apply`."""
        # No model computes in float64, so this probe shows whether a type was asked for.
        probe_type = torch.float32 if self.device.type == "mps" else torch.float64
        try:
            probe = fn(torch.empty(0, dtype=probe_type, device=self.device))
        except TypeError:  # MPS has no float64
            probe = fn(torch.empty(0, dtype=(probe_type := torch.float32), device=self.device))
        backend, dtype = self._request
        dtype = dtype if probe.dtype == probe_type else probe.dtype
        if probe.device != self.device or (dtype or self.dtype) != self.dtype:
            self.file = self.current_file(model)
            self.fill(model, backend, probe.device, dtype)
        return model

    def cast(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return a call's arguments in the model's type. Timesteps keep theirs: bf16 lacks 999."""

        def cast(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim < 2:
                return value
            turns = value.ndim == 4 and not self.is_foreign
            layout = torch.channels_last if turns else torch.preserve_format
            return value.detach().to(self.dtype, memory_format=layout)

        return tuple(map(cast, args)), {key: cast(value) for key, value in kwargs.items()}

    def current_file(self, model: nn.Module) -> ModelFile:
        """Return `file` with the changes since to its unquantized tensors. Refuse any other."""
        file, state = self.file, stored_tensors(model)
        built = (i for name, m in self._stand_ins(self._layers) for i in m.named_buffers(name))
        plain = ((key, file.unquantized(key)) for key in self._stored if not self._is_built(key))
        tensors, refused = dict(file.tensors), list(low_bit_layers(model))
        for key, before in chain(built, plain):
            now = state.pop(key, before.new_empty(0))
            if torch.equal(now, before.to(now)):
                continue
            is_storable = key in self._stored and key in tensors and f"{key}_scales" not in tensors
            kept = now.detach().to("cpu", tensors[key].dtype, copy=True) if is_storable else None
            if kept is not None and kept.shape == tensors[key].shape and kept.isfinite().all():
                tensors[key] = kept
            else:
                refused.append(key)
        if refused := [*refused, *state]:
            raise DiscretaError(
                f"a packed model cannot keep the changes to {first_few(refused, 3)}: it stores "
                "finite biases, norms and 16-bit layers, and no others. To change low-bit weights, "
                "train on with model.init_from"
            )
        return replace(file, tensors=tensors)

    def _restore_blocks(self, model: nn.Module) -> None:
        if self.backend and (unfuse := backends.BACKENDS[self.backend].unfuse):
            unfuse(model)

    def _is_built(self, key: str) -> bool:
        name, _, kind = key.rpartition(".")
        return kind == "weight" and name in self._layers

    def _assign_the_rest(self, model: nn.Module) -> None:
        """Replace each tensor that no stand-in takes. Those that were tied stay so."""
        values: dict[int, Tensor] = {}
        for key, old in chain(model.named_parameters(), model.named_buffers()):
            if not self._is_built(key) and (key in self._stored or key in self._tables):
                source = self._tables[key] if key in self._tables else self.file.unquantized(key)
                kind = self.dtype if source.is_floating_point() else source.dtype
                value = source.detach().to(self.device, kind, copy=True)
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

    def _stand_ins(self, layers: Mapping[str, Layer]) -> Iterator[tuple[str, PackedLayer]]:
        file, device, build = self.file, self.device, backends.BACKENDS[self.backend].build
        # Largest first, so that the largest temporaries come while little is resident.
        for name, layer in sorted(layers.items(), key=lambda item: -item[1].weight.numel()):
            if name in self._low_bit:
                weight = file.quantized(name, layer.weight.shape, device)
                yield name, build(layer, weight, self.dtype)
            else:
                half = file.unquantized(f"{name}.weight").to(device)
                yield name, HalfLayer(layer, half, self.dtype)


class WeightOutline(NamedTuple):
    """What a model's own code may still ask of a weight that is packed."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size


def _blend_in(layer: PackedLayer, dtype: torch.dtype, device: torch.device) -> None:
    """Make a stand-in behave as torch's layer does, towards code that we do not know."""
    if not hasattr(layer, "weight"):
        vars(layer)["weight"] = WeightOutline(dtype, device, layer.shape)
    if layer.is_conv:
        layer.register_forward_hook(_in_the_input_s_layout)


def _in_the_input_s_layout(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.contiguous() if args and args[0].is_contiguous() else output  # for `.view`


def _hollow(layer: Layer) -> Layer:
    """Return a copy of a layer with its parameters on the meta device."""
    twin = copy.copy(layer)
    twin._modules = {}
    twin._parameters = {
        name: None if value is None else nn.Parameter(value.detach().to("meta"), False)
        for name, value in layer._parameters.items()
    }
    return twin
