"""The packed model file. docs/formats.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from discreta.aquarius.diffusion.unet import UNET, describe
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.packing import pack_base3, pack_signs, unpack_base3, unpack_signs
from discreta.aquarius.lowbit.quantizer import Quantized, quantize
from discreta.errors import DiscretaError, first_few, first_line
from discreta.files import PathLike, existing
from discreta.tensor_file import Format

PACKED = Format("discreta.aquarius", 1)
FILE_NAME = "unet.safetensors"
ATTACHED = "files/"  # the prefix of tensors that hold an encoder's files
_CODES_PER_BYTE = {"ternary": 5, "binary": 8}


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
        """Pack a UNet that holds latent weights."""
        return cls.from_weights(describe(unet), unet.state_dict())

    @classmethod
    def from_weights(cls, blueprint: Blueprint, weights: Mapping[str, Tensor]) -> Self:
        file, packed = cls(blueprint, {}), blueprint.low_bit(blueprint.skeleton())
        for key, weight in weights.items():
            name, _, kind = key.rpartition(".")
            if name in packed and kind == "weight":
                file.store(name, quantize(weight, blueprint.mode, blueprint.group_size))
            else:
                file.tensors[key] = weight.detach().to("cpu", torch.float16, copy=True)
        file.check()
        if bad := [key for key, tensor in file.tensors.items() if not tensor.isfinite().all()]:
            raise DiscretaError(
                f"cannot pack weights that are not finite in fp16: {first_few(bad)}"
            )
        return file

    @classmethod
    def from_header(cls, header: Mapping[str, Any], tensors: dict[str, Tensor]) -> Self:
        rest = dict(header)
        blueprint = Blueprint(UNET, rest.pop("unet"), rest.pop("mode"), rest.pop("group_size"))
        return cls(blueprint, tensors, **rest)

    @classmethod
    def read(cls, path: Path) -> Self:
        tensors, header = PACKED.read(path)
        try:
            file = cls.from_header(header, tensors)
            file.check()
        except (DiscretaError, TypeError, ValueError, LookupError, ArithmeticError) as error:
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
        weights = {}
        for key, tensor in self.blueprint.skeleton().state_dict().items():
            if key in self.tensors:
                weights[key] = self.unquantized(key).float()
            else:
                name = key.removesuffix(".weight")
                weights[key] = self.quantized(
                    name, tensor.shape, torch.device("cpu")
                ).latent_weight()
        return weights

    def compacted(self) -> Self:
        """Return this model with the time-embedding path in 8 bits, and a scale for each row."""
        tensors = dict(self.tensors)
        for key, tensor in self.tensors.items():
            if not self.compact and tensor.ndim == 2 and self.blueprint.is_compactable(key):
                scales = (tensor.float().abs().amax(1) / 127).clamp_min(1e-12)
                tensors[key] = (tensor / scales[:, None]).round().to(torch.int8)
                tensors[f"{key}_scales"] = scales
        return replace(self, tensors=tensors, compact=True)

    def check(self) -> None:
        """Raise unless the tensors are exactly those that the declared UNet needs."""
        skeleton, group_size = self.blueprint.skeleton(), self.blueprint.group_size
        packed = {f"{name}.weight": name for name in self.blueprint.low_bit(skeleton)}
        needed: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        for key, tensor in skeleton.state_dict().items():
            if name := packed.get(key):
                count = tensor.numel()
                needed[f"{name}.codes"] = torch.uint8, (-(-count // _CODES_PER_BYTE[self.mode]),)
                needed[f"{name}.scales"] = torch.float16, (-(-count // group_size),)
            elif self.compact and tensor.ndim == 2 and self.blueprint.is_compactable(key):
                needed[key] = torch.int8, tuple(tensor.shape)
                needed[f"{key}_scales"] = torch.float32, (len(tensor),)
            else:
                needed[key] = torch.float16, tuple(tensor.shape)
        found = {
            key: (tensor.dtype, tuple(tensor.shape))
            for key, tensor in self.tensors.items()
            if not key.startswith(ATTACHED)
        }
        if wrong := sorted({key for key, _ in needed.items() ^ found.items()}):
            raise DiscretaError(f"tensors are missing, extra or misshapen: {first_few(wrong, 3)}")


def blueprint_header(blueprint: Blueprint) -> dict[str, Any]:
    """Return a blueprint as files and run records state it."""
    return {"unet": blueprint.config, "mode": blueprint.mode, "group_size": blueprint.group_size}


def find_model_file(path: PathLike) -> Path:
    root = existing(path)
    for candidate in (root, root / FILE_NAME, root / "model" / FILE_NAME):
        if candidate.is_file():
            return candidate
    raise DiscretaError(
        f"{path}: no model/{FILE_NAME} here. If its training is not finished, "
        "`discreta aquarius pack` makes a model from the newest checkpoint"
    )
