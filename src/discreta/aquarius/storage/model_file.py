"""The packed model file. docs/formats.md describes it."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.packing import pack_base3, pack_signs, unpack_base3, unpack_signs
from discreta.aquarius.lowbit.quantizer import Quantized, quantize
from discreta.aquarius.lowbit.scales import LOG_SCALES, with_scales
from discreta.aquarius.migrations import PACKED
from discreta.aquarius.storage.families import (
    blueprint_header,
    blueprint_of,
    check_tables,
    take_blueprint,
)
from discreta.errors import DiscretaError, first_few, first_line
from discreta.files import PathLike, existing, head

FILE_NAME = "unet.safetensors"
ATTACHED = "files/"  # the prefix of tensors that hold an encoder's files
CODES_PER_BYTE = {"ternary": 5, "binary": 8}


@dataclass(frozen=True)
class ModelFile:
    """The contents of a packed file. Once read, its tensors are memory-mapped."""

    blueprint: Blueprint
    tensors: dict[str, Tensor]
    compact: bool = False
    pipeline: dict[str, Any] | None = None
    """The schedule, the prediction type and the encoders; a bare UNet has none."""
    training: dict[str, Any] = field(default_factory=dict)
    """The run's config, step and data fingerprint, where known."""

    @classmethod
    def from_unet(cls, unet: nn.Module) -> Self:
        """Pack a UNet, or any other module, that holds latent weights."""
        if any(isinstance(module, PackedLayer) for module in unet.modules()):
            raise DiscretaError("a part of this module is packed already; save that part alone")
        return cls.from_weights(blueprint_of(unet), stored_tensors(unet), unet)

    @classmethod
    def from_weights(
        cls, blueprint: Blueprint, weights: Mapping[str, Tensor], model: nn.Module | None = None
    ) -> Self:
        """Pack the weights of `model`, which is by default the blueprint's own."""
        model = blueprint.skeleton() if model is None else model
        file, packed, types = cls(blueprint, {}), blueprint.low_bit(model), _stored_types(model)
        low_bit = blueprint.mode, blueprint.group_size
        for key, weight in weights.items():
            name, _, kind = key.rpartition(".")
            learned = weights.get(f"{name}.{LOG_SCALES}")
            if name in packed and kind == "weight" and learned is not None:
                file.store(name, with_scales(weight, learned, *low_bit))
            elif name in packed and kind == "weight":
                file.store(name, quantize(weight, *low_bit))
            elif name not in packed or kind != LOG_SCALES:
                file.tensors[key] = weight.detach().to("cpu", types.get(key), copy=True)
        file.check(model)
        halves = {key: t for key, t in file.tensors.items() if t.dtype == torch.float16}
        if bad := [key for key, tensor in halves.items() if not tensor.isfinite().all()]:
            raise DiscretaError(
                f"cannot pack weights that are not finite in fp16: {first_few(bad)}"
            )
        return file

    @classmethod
    def from_header(cls, header: Mapping[str, Any], tensors: dict[str, Tensor]) -> Self:
        rest = dict(header)
        return cls(take_blueprint(rest), tensors, **rest)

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
        PACKED.write(path, self.tensors, blueprint_header(self.blueprint) | rest)

    @property
    def mode(self) -> str:
        return self.blueprint.mode

    def store(self, name: str, weight: Quantized) -> None:
        pack = pack_base3 if self.mode == "ternary" else pack_signs
        self.tensors[f"{name}.codes"] = pack(weight.codes).cpu()
        self.tensors[f"{name}.scales"] = weight.scales.cpu()

    def quantized(self, name: str, shape: torch.Size, device: torch.device) -> Quantized:
        """Return a layer's codes and scales as stored. They are never derived a second time."""
        unpack = unpack_base3 if self.mode == "ternary" else unpack_signs
        codes = unpack(self.tensors[f"{name}.codes"].to(device), shape.numel()).view(shape)
        return Quantized(
            codes, self.tensors[f"{name}.scales"].to(device, copy=True), self.blueprint.group_size
        )

    def unquantized(self, key: str) -> Tensor:
        tensor, scales = self.tensors[key], self.tensors.get(f"{key}_scales")
        return tensor if scales is None else (tensor * scales[:, None]).half()

    def latent_weights(self) -> dict[str, Tensor]:
        """Return weights to train on from, which pack to this file again."""
        return self._weights(Quantized.latent_weight)

    def dense_weights(self) -> dict[str, Tensor]:
        """Return the weights of a float model that computes what this one does."""
        return self._weights(Quantized.dequantize)

    def _weights(self, expand: Callable[[Quantized], Tensor]) -> dict[str, Tensor]:
        weights = {}
        for key, tensor in stored_tensors(self.blueprint.skeleton()).items():
            if key in self.tensors:
                weights[key] = self.unquantized(key).float()
            else:
                name = key.removesuffix(".weight")
                weights[key] = expand(self.quantized(name, tensor.shape, torch.device("cpu")))
        return weights

    def compacted(self) -> Self:
        """Return this model with the time-embedding path in 8 bits, and a scale for each row."""
        if self.compact:
            return self
        tensors = dict(self.tensors)
        for key, tensor in self.tensors.items():
            if self._is_compactable(key, tensor.ndim, tensor.dtype):
                scales = (tensor.float().abs().amax(1) / 127).clamp_min(1e-12)
                tensors[key] = (tensor / scales[:, None]).round().to(torch.int8)
                tensors[f"{key}_scales"] = scales
        if len(tensors) == len(self.tensors):
            raise DiscretaError("compact is for a time embedding in 16 bits; this model has none")
        return replace(self, tensors=tensors, compact=True)

    def check(self, model: nn.Module | None = None) -> None:
        """Raise unless the tensors are exactly those that `model`, or the declared one, needs."""
        if model is None:
            check_tables(model := self.blueprint.skeleton())
        group_size, types = self.blueprint.group_size, _stored_types(model)
        packed = {f"{name}.weight": name for name in self.blueprint.low_bit(model)}
        needed: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        for key, tensor in stored_tensors(model).items():
            if name := packed.get(key):
                count = tensor.numel()
                needed[f"{name}.codes"] = torch.uint8, (-(-count // CODES_PER_BYTE[self.mode]),)
                needed[f"{name}.scales"] = torch.float16, (-(-count // group_size),)
            elif self.compact and self._is_compactable(key, tensor.ndim, types[key]):
                needed[key] = torch.int8, tuple(tensor.shape)
                needed[f"{key}_scales"] = torch.float32, (len(tensor),)
            else:
                needed[key] = types[key], tuple(tensor.shape)
        found = {
            key: (tensor.dtype, tuple(tensor.shape))
            for key, tensor in self.tensors.items()
            if not key.startswith(ATTACHED)
        }
        if wrong := sorted({key for key, _ in needed.items() ^ found.items()}):
            raise DiscretaError(f"tensors are missing, extra or misshapen: {first_few(wrong, 3)}")

    def _is_compactable(self, key: str, axes: int, dtype: torch.dtype) -> bool:
        return (axes, dtype) == (2, torch.float16) and self.blueprint.is_compactable(key)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and lasting buffers. One that is tied has its first name."""
    state = model.state_dict()
    if odd := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise DiscretaError(f"a packed file holds tensors alone, and not {first_few(odd, 3)}")
    buffers = {key: buffer for key, buffer in model.named_buffers() if key in state}
    return dict(model.named_parameters()) | buffers


def _stored_types(model: nn.Module) -> dict[str, torch.dtype]:
    """Buffers keep 32 bits: a batch norm's variance may be far outside the range of fp16."""
    types = {}
    for key, tensor in stored_tensors(model).items():
        floating = torch.float16 if isinstance(tensor, nn.Parameter) else torch.float32
        types[key] = floating if tensor.is_floating_point() else tensor.dtype
    return types


def find_model_file(path: PathLike, fetched: Path | None = None) -> Path:
    """Return the packed file at `path`, or in `fetched`, which is its copy from the hub."""
    root = fetched or existing(path)
    for candidate in (root, root / FILE_NAME, root / "model" / FILE_NAME):
        if candidate.is_file():
            return candidate
    refuse_diffusers_folder(root, path)
    raise DiscretaError(
        f"{path}: no model/{FILE_NAME} here. If its training is not finished, "
        "`discreta aquarius pack` makes a model from the newest checkpoint"
    )


def refuse_diffusers_folder(folder: Path, shown: PathLike) -> None:
    if (folder / "unet" / FILE_NAME).is_file():
        raise DiscretaError(
            f"{shown}: a pipeline of diffusers with a packed UNet; open it with its own class, or "
            "its unet/ folder with load_packed"
        )
    if (folder / "model_index.json").is_file() or b"_class_name" in head(folder / "config.json"):
        raise DiscretaError(
            f"{shown}: a model of diffusers, and no packed one; to make one of it, use: "
            f"discreta aquarius convert {shlex.quote(str(shown))} --out DIR"
        )
