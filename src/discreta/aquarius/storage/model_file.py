"""The packed model file. docs/formats.md describes it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor

from discreta.aquarius.diffusion.unet import check_sizes
from discreta.aquarius.lowbit.layers import TIME_PATH, is_quantized, low_bit_layers, weight_layers
from discreta.aquarius.lowbit.packing import pack_base3, pack_signs, unpack_base3, unpack_signs
from discreta.aquarius.lowbit.quantizer import MODES, Quantized, quantize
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

    unet: dict[str, Any]
    mode: str
    group_size: int
    tensors: dict[str, Tensor]
    compact: bool = False
    pipeline: dict[str, Any] | None = None
    """The schedule, the prediction type and the encoders; a bare UNet has none."""
    training: dict[str, Any] = field(default_factory=dict)
    """The run's config, step and data fingerprint, where known."""

    @classmethod
    def from_unet(cls, unet: UNet2DConditionModel) -> Self:
        """Pack a UNet that holds latent weights."""
        layer = next(iter(low_bit_layers(unet).values()), None)
        mode, group_size = (layer.mode, layer.group_size) if layer else ("float", 128)
        config = {key: value for key, value in unet.config.items() if not key.startswith("_")}
        return cls.from_weights(config, mode, group_size, unet.state_dict())

    @classmethod
    def from_weights(
        cls, unet: dict[str, Any], mode: str, group_size: int, weights: Mapping[str, Tensor]
    ) -> Self:
        file = cls(unet, mode, group_size, {})
        packed = set(file.packed_layers(file.skeleton()))
        for key, weight in weights.items():
            name, _, kind = key.rpartition(".")
            if name in packed and kind == "weight":
                file.store(name, quantize(weight, mode, group_size))
            else:
                file.tensors[key] = weight.detach().to("cpu", torch.float16, copy=True)
        file.check()
        if bad := [key for key, tensor in file.tensors.items() if not tensor.isfinite().all()]:
            raise DiscretaError(
                f"cannot pack weights that are not finite in fp16: {first_few(bad)}"
            )
        return file

    @classmethod
    def read(cls, path: Path) -> Self:
        tensors, config = PACKED.read(path)
        try:
            file = cls(tensors=tensors, **config)
            file.check()
        except (DiscretaError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise DiscretaError(f"{path}: not a sound model: {first_line(error)}") from error
        return file

    def write(self, path: Path) -> None:
        PACKED.write(path, self.tensors, {k: v for k, v in vars(self).items() if k != "tensors"})

    def skeleton(self) -> UNet2DConditionModel:
        """Return the UNet on the meta device, where it takes no memory."""
        check_sizes(self.unet)
        with torch.device("meta"):
            return UNet2DConditionModel(**self.unet)

    def packed_layers(self, skeleton: torch.nn.Module) -> Iterator[str]:
        return (n for n in weight_layers(skeleton) if self.mode != "float" and is_quantized(n))

    def store(self, name: str, weight: Quantized) -> None:
        pack = pack_base3 if self.mode == "ternary" else pack_signs
        self.tensors[f"{name}.codes"] = pack(weight.codes).cpu()
        self.tensors[f"{name}.scales"] = weight.scales.cpu()

    def quantized(self, name: str, shape: torch.Size, device: torch.device) -> Quantized:
        """Return a layer's codes and scales as stored. They are never derived a second time."""
        unpack = unpack_base3 if self.mode == "ternary" else unpack_signs
        codes = unpack(self.tensors[f"{name}.codes"].to(device), shape.numel()).view(shape)
        return Quantized(codes, self.tensors[f"{name}.scales"].to(device), self.group_size)

    def unquantized(self, key: str) -> Tensor:
        tensor, scales = self.tensors[key], self.tensors.get(f"{key}_scales")
        return tensor if scales is None else (tensor * scales[:, None]).half()

    def latent_weights(self) -> dict[str, Tensor]:
        """Return weights to train on from, which pack to this file again."""
        weights = {}
        for key, tensor in self.skeleton().state_dict().items():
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
            if not self.compact and _is_time_weight(key, tensor):
                scales = (tensor.float().abs().amax(1) / 127).clamp_min(1e-12)
                tensors[key] = (tensor / scales[:, None]).round().to(torch.int8)
                tensors[f"{key}_scales"] = scales
        return replace(self, tensors=tensors, compact=True)

    def check(self) -> None:
        """Raise unless the tensors are exactly those that the declared UNet needs."""
        if self.mode not in MODES or not 1 <= self.group_size <= 2**16:
            raise DiscretaError(f"unknown mode {self.mode!r}, or groups of {self.group_size}")
        skeleton = self.skeleton()
        packed = {f"{name}.weight": name for name in self.packed_layers(skeleton)}
        needed: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        for key, tensor in skeleton.state_dict().items():
            if name := packed.get(key):
                count = tensor.numel()
                needed[f"{name}.codes"] = torch.uint8, (-(-count // _CODES_PER_BYTE[self.mode]),)
                needed[f"{name}.scales"] = torch.float16, (-(-count // self.group_size),)
            elif self.compact and _is_time_weight(key, tensor):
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


def find_model_file(path: PathLike) -> Path:
    root = existing(path)
    for candidate in (root, root / FILE_NAME, root / "model" / FILE_NAME):
        if candidate.is_file():
            return candidate
    raise DiscretaError(
        f"{path}: no model/{FILE_NAME} here. If its training is not finished, "
        "`discreta aquarius pack` makes a model from the newest checkpoint"
    )


def _is_time_weight(key: str, tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not TIME_PATH.isdisjoint(key.split("."))
