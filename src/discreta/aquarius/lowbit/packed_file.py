"""The packed file. docs/formats.md describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.blueprint import ANY_MODULE, Blueprint, Family
from discreta.aquarius.lowbit.custom import GroupFunction, not_given, quantizer_with
from discreta.aquarius.lowbit.layers import key_of, low_bit_layers, weight_layers
from discreta.aquarius.lowbit.packing import pack_base3, pack_signs, unpack_base3, unpack_signs
from discreta.aquarius.lowbit.quantizer import Quantized
from discreta.aquarius.lowbit.selection import in_torch_s_blocks, opened
from discreta.errors import DiscretaError, first_few, first_line
from discreta.tensor_file import TensorFormat

# From version 2 it may hold other models than the UNet. From 3, its settings are of version 2.
PACKED = TensorFormat("discreta.aquarius", [[], []])
ATTACHED = "files/"  # the prefix of tensors that hold an encoder's files
CODES_PER_BYTE = {"ternary": 5, "binary": 8}
_MAX_TABLE_VALUES = 2**28
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class PackedFile:
    """The contents of a packed file. Once read, its tensors are memory-mapped."""

    blueprint: Blueprint
    tensors: dict[str, Tensor]
    compact: bool = False
    pipeline: dict[str, Any] | None = None
    """What its owner needs to use the model, such as a schedule and encoders."""
    training: dict[str, Any] = field(default_factory=dict)
    """The run's config, step and data fingerprint, where known."""

    @classmethod
    def from_weights(
        cls, blueprint: Blueprint, weights: Mapping[str, Tensor], model: nn.Module | None = None
    ) -> Self:
        """Pack the weights of `model`, which is by default the blueprint's own."""
        model = blueprint.skeleton() if model is None else model
        file = cls(replace(blueprint, quantizer=None), {})
        rest = dict(weights)
        with opened(model):
            for name, layer in blueprint.low_bit(model).items():
                quantizer = blueprint.quantizer_of(weights, name, layer)
                if key_of(name, layer) in rest:
                    latent = [rest.pop(key_of(name, layer, own)) for own in quantizer.reads]
                    file.store(name, quantizer.quantize(*latent))
        types = _stored_types(model)
        for key, weight in rest.items():
            file.tensors[key] = weight.detach().to("cpu", types.get(key), copy=True)
        file.check(model)
        halves = {key: t for key, t in file.tensors.items() if t.dtype == torch.float16}
        if bad := [key for key, tensor in halves.items() if not tensor.isfinite().all()]:
            raise DiscretaError(
                f"cannot pack weights that are not finite in fp16: {first_few(bad)}"
            )
        return file

    @staticmethod
    def family_of(header: Mapping[str, Any]) -> Family:
        """Return the family that a header names. A subclass may know classes to build."""
        return ANY_MODULE

    @classmethod
    def from_header(cls, header: Mapping[str, Any], tensors: dict[str, Tensor]) -> Self:
        rest = {key: value for key, value in header.items() if key != "class"}
        stated = [rest.pop(key) for key in ("unet", "mode", "group_size")]
        stated.append(rest.pop("layers", None))
        blueprint = Blueprint(cls.family_of(header), *stated)
        if rest.pop("quantizer", None):
            blueprint = replace(blueprint, quantizer=not_given)
        if tensors and blueprint.family.is_foreign and blueprint.mode != "float":
            blueprint = replace(blueprint, layers=blueprint.layers or _coded(blueprint, tensors))
        return cls(blueprint, tensors, **rest)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return a file, checked against the model that it declares if it can declare one."""
        tensors, header = PACKED.read(path)
        try:
            file = cls.from_header(header, tensors)
            if file.blueprint.family.model_class:
                file.check()
        except Exception as error:  # a model's class may raise anything for a bad config
            raise DiscretaError(f"{path}: not a sound model: {first_line(error)}") from error
        return file

    def write(self, path: Path) -> None:
        rest = {"compact": self.compact, "pipeline": self.pipeline, "training": self.training}
        PACKED.write(path, self.tensors, self.blueprint.header() | rest)

    @property
    def mode(self) -> str:
        return self.blueprint.mode

    def store(self, name: str, weight: Quantized) -> None:
        pack = pack_base3 if self.mode == "ternary" else pack_signs
        self.tensors[f"{name}.codes"] = pack(weight.codes).cpu()
        self.tensors[f"{name}.scales"] = _narrowest(weight.scales)

    def keep(self, key: str, tensor: Tensor) -> None:
        """Store a tensor that is not quantized, without loss."""
        self.tensors[key] = _narrowest(tensor) if tensor.is_floating_point() else tensor.clone()
        if not self.tensors[key].isfinite().all():
            raise DiscretaError(f"cannot pack weights that are not finite: {key}")

    def quantized(self, name: str, shape: torch.Size, device: torch.device) -> Quantized:
        """Return a layer's codes and scales as stored. They are never derived a second time."""
        unpack = unpack_base3 if self.mode == "ternary" else unpack_signs
        codes = unpack(self.tensors[f"{name}.codes"].to(device), shape.numel()).view(shape)
        scales = self.tensors[f"{name}.scales"]
        dtype = torch.float16 if scales.dtype == torch.float16 else torch.float32
        return Quantized(codes, scales.to(device, dtype, copy=True), self.blueprint.group_size)

    def unquantized(self, key: str) -> Tensor:
        tensor = self.tensors[key]
        scales = self.tensors.get(f"{key}_scales")
        return tensor if scales is None else (tensor * scales[:, None]).half()

    def latent_weights(
        self, model: nn.Module | None = None, quantizer: GroupFunction | None = None
    ) -> dict[str, Tensor]:
        """Return weights to train on from, which pack to this file again.

        `model` is needed if the file names no class. A user's `quantizer` may move the weights.
        """
        taken = quantizer_with(quantizer, self.mode, self.blueprint.group_size)
        return self._weights(lambda weight: taken.latent_weight(weight, torch.float32), model)

    def dense_weights(self, model: nn.Module | None = None) -> dict[str, Tensor]:
        """Return the weights of a float model that computes what this one does."""
        return self._weights(Quantized.dequantize, model)

    def _weights(
        self, expand: Callable[[Quantized], Tensor], model: nn.Module | None
    ) -> dict[str, Tensor]:
        model = self.blueprint.skeleton() if model is None else model
        packed = self._packed_keys(model)
        weights = {}
        for key, tensor in stored_tensors(model).items():
            if key in packed:
                weights[key] = expand(
                    self.quantized(packed[key], tensor.shape, torch.device("cpu"))
                )
            else:
                value = self.unquantized(key)
                weights[key] = value.float() if value.is_floating_point() else value
        return weights

    def _packed_keys(self, model: nn.Module) -> dict[str, str]:
        """Return the names of the low-bit layers, by the keys of their weights."""
        with opened(model):
            return {key_of(n, layer): n for n, layer in self.blueprint.low_bit(model).items()}

    def compacted(self, roles: frozenset[str] = frozenset()) -> Self:
        """Return this with the compactable layers, or those of `roles`, in 8 bits a weight."""
        if self.compact:
            return self
        tensors = dict(self.tensors)
        roles = self.blueprint.family.compactable or roles
        for key, tensor in self.tensors.items():
            if (tensor.ndim, tensor.dtype) == (2, torch.float16) and roles & {*key.split(".")}:
                scales = (tensor.float().abs().amax(1) / 127).clamp_min(1e-12)
                tensors[key] = (tensor / scales[:, None]).round().to(torch.int8)
                tensors[f"{key}_scales"] = scales
        if len(tensors) == len(self.tensors):
            raise DiscretaError("compact is for a time embedding in 16 bits; this model has none")
        return replace(self, tensors=tensors, compact=True)

    def check(self, model: nn.Module | None = None) -> None:
        """Raise unless the tensors are exactly those that `model`, or the declared one, needs."""
        if model is None:
            model = self.blueprint.skeleton()
            # Those that it computes have no file to bound them.
            if sum(buffer.numel() for buffer in model.buffers()) > _MAX_TABLE_VALUES:
                raise DiscretaError(f"its buffers are beyond the limit of {_MAX_TABLE_VALUES:,}")
        group_size = self.blueprint.group_size
        types = _stored_types(model)
        packed = self._packed_keys(model)
        needed: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        for key, tensor in stored_tensors(model).items():
            if name := packed.get(key):
                count = tensor.numel()
                needed[f"{name}.codes"] = torch.uint8, (-(-count // CODES_PER_BYTE[self.mode]),)
                needed[f"{name}.scales"] = torch.float16, (-(-count // group_size),)
            elif self.compact and tensor.ndim == 2 and f"{key}_scales" in self.tensors:
                needed[key] = torch.int8, tuple(tensor.shape)
                needed[f"{key}_scales"] = torch.float32, (len(tensor),)
            else:
                needed[key] = types[key], tuple(tensor.shape)
        found = {
            key: (tensor.dtype, tuple(tensor.shape))
            for key, tensor in self.tensors.items()
            if not key.startswith(ATTACHED)
        }
        for key, (dtype, shape) in needed.items() if self.blueprint.family.is_foreign else ():
            if dtype in _FLOATS and key in found and found[key][0] in _FLOATS:
                needed[key] = found[key][0], shape  # it may have kept its source's type
        if wrong := sorted({key for key, _ in needed.items() ^ found.items()}):
            raise DiscretaError(f"tensors are missing, extra or misshapen: {first_few(wrong, 3)}")
        # Earlier releases left torch's attention in full precision, and their files still fit.
        exempt = in_torch_s_blocks(model)
        low_bit = {name for name, layer in low_bit_layers(model).items() if layer not in exempt}
        if extra := low_bit - {*packed.values()}:
            raise DiscretaError(f"{min(extra)} is low-bit in the module, and not in the file")


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and lasting buffers. One that is tied has its first name."""
    state = model.state_dict()
    if odd := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise DiscretaError(f"a packed file holds tensors alone, and not {first_few(odd, 3)}")
    buffers = {key: buffer for key, buffer in model.named_buffers() if key in state}
    return dict(model.named_parameters()) | buffers


def _narrowest(tensor: Tensor) -> Tensor:
    """Return a copy in the first of our types that holds the values, or else in the last."""
    for dtype in _FLOATS:
        copy = tensor.detach().to("cpu", dtype, copy=True)
        if torch.equal(copy.to(tensor), tensor):
            break
    return copy


def _coded(blueprint: Blueprint, tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Return the low-bit layers of a foreign model whose file does not list them."""
    layers = weight_layers(blueprint.skeleton()).items()
    return {name: list(layer.weight.shape) for name, layer in layers if f"{name}.codes" in tensors}


def _stored_types(model: nn.Module) -> dict[str, torch.dtype]:
    """Buffers keep 32 bits: a batch norm's variance may be far outside the range of fp16."""
    types = {}
    for key, tensor in stored_tensors(model).items():
        floating = torch.float16 if isinstance(tensor, nn.Parameter) else torch.float32
        types[key] = floating if tensor.is_floating_point() else tensor.dtype
    return types
