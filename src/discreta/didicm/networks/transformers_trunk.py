"""A vision model in the format of transformers, as a trunk that gives pooled features."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from discreta.didicm.networks.dinov2 import Dinov2, is_dinov2, pooled
from discreta.errors import DiscretaError, first_few, first_line
from discreta.files import read_json
from discreta.tensor_file import open_tensors

_MOST_LAYERS = 256

Architecture = Mapping[str, Any]
"""A model's `config.json`. A classifier stores it, so that loading needs no hub."""


def is_transformers(backbone: str) -> bool:
    return "/" in backbone and not backbone.startswith("timm/")


class TransformersTrunk(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, config = model, model.config
        if "pixel_values" not in (accepted := inspect.signature(model.forward).parameters):
            raise DiscretaError(f"a model of the type {config.model_type} does not read images")
        resizes = "interpolate_pos_encoding" in accepted
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
        if self.has_class_token:
            model.pooler = None  # published ViTs have no weights for it
        width = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        self.num_features: int = width * (1 + self.has_class_token)

    @property
    def architecture(self) -> Architecture:
        return _public(json.loads(self.model.config.to_json_string(use_diff=False)))

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        if not self.has_class_token:
            return output.pooler_output.flatten(1)
        return pooled(output.last_hidden_state)


def transformers_trunk(
    name: str, pretrained: bool, image_size: int, architecture: Architecture | None
) -> Any:
    """Return the model of a hub name or a folder; without `pretrained`, with random weights."""
    architecture = architecture or _read(name, "config.json")
    depth = sum(architecture.get("depths") or [architecture.get("num_hidden_layers") or 0])
    if depth > _MOST_LAYERS:
        raise DiscretaError(f"model.backbone '{name}' declares more than {_MOST_LAYERS} layers")
    if isinstance(patch := architecture.get("patch_size"), int) and image_size < patch:
        raise DiscretaError(f"data.image_size must be at least {patch}, the patch size of {name}")
    if not is_dinov2(architecture):
        return _from_library(name, pretrained, architecture)
    trunk = Dinov2(architecture)
    if pretrained:
        with open_tensors(_fetch(name, "model.safetensors")) as file:
            weights = {k.removeprefix("dinov2."): file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
        own = trunk.state_dict()
        _refuse_missing(
            name, [k for k in own if k not in weights or weights[k].shape != own[k].shape]
        )
        trunk.load_state_dict({key: weights[key] for key in own})
    return trunk


def _from_library(name: str, pretrained: bool, architecture: Architecture) -> TransformersTrunk:
    from transformers import AutoConfig, AutoModel  # takes seconds

    options = {"dtype": torch.float32, "trust_remote_code": False}
    try:
        if not pretrained:
            config = AutoConfig.for_model(**_public(architecture))
            config = getattr(config, "vision_config", config)
            return TransformersTrunk(AutoModel.from_config(config, **options))
        model, found = AutoModel.from_pretrained(_place(name), output_loading_info=True, **options)
        trunk = TransformersTrunk(getattr(model, "vision_model", model))
    except Exception as error:  # transformers raises errors of many families
        raise DiscretaError(f"cannot load model.backbone '{name}': {first_line(error)}") from error
    _refuse_missing(name, sorted(k for k in found["missing_keys"] if not k.startswith("pooler.")))
    return trunk.train()


def _refuse_missing(name: str, missing: list[str]) -> None:
    if missing:
        raise DiscretaError(f"model.backbone '{name}' lacks weights: {first_few(missing, 3)}")


def input_settings(name: str) -> tuple[int, Any, Any]:
    """Return the side, mean and standard deviation of the model's images, where it says them."""
    config = _read(name, "config.json")
    try:
        processor = _read(name, "preprocessor_config.json")
    except DiscretaError:
        processor = {}
    sizes = processor.get("crop_size"), processor.get("size"), config.get("image_size"), 224
    size = next(filter(None, sizes))
    side = min(filter(None, size.values())) if isinstance(size, dict) else size
    return side, processor.get("image_mean"), processor.get("image_std")


def _public(architecture: Architecture) -> dict[str, Any]:
    """Leave out the keys that say where a model came from, or that name code to fetch."""
    return {
        key: _public(value) if isinstance(value, dict) else value
        for key, value in architecture.items()
        if not key.startswith("_") and not key.endswith(("_implementation", "auto_map"))
    }


def _place(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _read(name: str, file: str) -> dict[str, Any]:
    if not isinstance(values := read_json(path := _fetch(name, file)), dict):
        raise DiscretaError(f"{path}: not a JSON object")
    return values


def _fetch(name: str, file: str) -> Path:
    if (folder := Path(_place(name))).is_dir() or name.startswith((".", "~", "/")):
        if not (folder / file).is_file():
            raise DiscretaError(f"model.backbone '{name}' is no folder with a {file}")
        return folder / file
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the hub's client raises errors of many families
        raise DiscretaError(
            f"model.backbone '{name}' is no folder here, and its {file} cannot be fetched from the "
            f"Hugging Face hub ({first_line(error).rstrip('.')}). Check the name and the network, "
            "or download it elsewhere and give its folder"
        ) from error
