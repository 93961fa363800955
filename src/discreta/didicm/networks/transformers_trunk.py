"""A vision model in the format of transformers, as a trunk that gives pooled features."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from discreta import hub
from discreta.didicm.config import ModelSection
from discreta.didicm.networks.dinov2 import Dinov2, is_dinov2
from discreta.didicm.networks.trial import measured_width
from discreta.errors import DiscretaError, first_few
from discreta.files import read_json
from discreta.tensor_file import open_tensors

_MOST_LAYERS = 256
_ROLE = "model.backbone"
_WIDTH = "discreta_width"

Architecture = Mapping[str, Any]
"""A model's `config.json` and its measured width. A classifier stores it, to load with no hub."""


def is_transformers(backbone: str) -> bool:
    return "/" in backbone and not backbone.startswith("timm/")


class TransformersTrunk(nn.Module):
    """Its features are the model's pooled output, or what its own last layer would get."""

    num_features: int

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        calls = model.forward, model.base_model.forward  # a classifier passes keywords on
        accepted = {name for call in calls for name in inspect.signature(call).parameters}
        if "pixel_values" not in accepted:
            kind = model.config.model_type
            raise DiscretaError(f"a model of the type {kind} does not read images")
        resizes = "interpolate_pos_encoding" in accepted
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        for name, layer in list(model.named_children()):
            if isinstance(layer, nn.Linear) and not layer.out_features:  # the last, for no classes
                setattr(model, name, nn.Identity())

    @property
    def architecture(self) -> Architecture:
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        return _public(config) | {_WIDTH: self.num_features}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        features = output.get("logits", output.get("pooler_output"))
        if features is None:
            raise DiscretaError(
                "transformers has neither a classifier nor a pooled output for it. If it has a "
                "class token, set model.pooling=all_tokens"
            )
        return features.squeeze((2, 3)) if features.ndim == 4 else features


class AllTokensTrunk(TransformersTrunk):
    """`model.pooling=all_tokens`: any class token beside the mean of all the other tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
        if self.has_class_token:
            model.pooler = None  # published ViTs have no weights for it
        width = getattr(model.config, "hidden_size", None) or model.config.hidden_sizes[-1]
        self.num_features = width * (1 + self.has_class_token)

    def forward(self, images: Tensor) -> Tensor:
        if not self.has_class_token:
            return super().forward(images)
        tokens = self.model(pixel_values=images, **self.options).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


def transformers_trunk(
    model: ModelSection, image_size: int, architecture: Architecture | None
) -> Any:
    """Return the backbone of a hub name or a folder; unless it is pretrained, at random."""
    name = model.backbone
    architecture = architecture or _read(name, "config.json")
    depth = sum(architecture.get("depths") or [architecture.get("num_hidden_layers") or 0])
    if depth > _MOST_LAYERS:
        raise DiscretaError(f"model.backbone '{name}' declares more than {_MOST_LAYERS} layers")
    if isinstance(patch := architecture.get("patch_size"), int) and image_size < patch:
        raise DiscretaError(f"data.image_size must be at least {patch}, the patch size of {name}")
    if not is_dinov2(architecture):
        theirs = _from_library(model, architecture)
        if model.pooling == "own":
            theirs.num_features = architecture.get(_WIDTH) or measured_width(
                theirs, name, image_size
            )
        return theirs
    trunk = Dinov2(architecture)
    if model.pretrained:
        with open_tensors(hub.model_file(name, "model.safetensors", _ROLE)) as file:
            weights = {k.removeprefix("dinov2."): file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
        own = trunk.state_dict()
        _refuse_missing(
            name, [k for k in own if k not in weights or weights[k].shape != own[k].shape]
        )
        trunk.load_state_dict({key: weights[key] for key in own})
    return trunk


def _from_library(section: ModelSection, architecture: Architecture) -> TransformersTrunk:
    from transformers import MODEL_MAPPING  # takes seconds

    name = section.backbone
    kind = TransformersTrunk if section.pooling == "own" else AllTokensTrunk
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    try:
        loader, config = _loader_and_config(architecture, section.pooling == "own")
        if not section.pretrained:
            return kind(loader.from_config(getattr(config, "vision_config", config), **options))
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, found = loader.from_pretrained(_place(name), config=config, **options)
        trunk = kind(getattr(model, "vision_model", model))
        if trunk.model is not model and type(trunk.model.config) not in MODEL_MAPPING:
            raise DiscretaError("transformers cannot build its vision part alone, as loading would")
    except Exception as error:  # transformers raises errors of many families
        raise DiscretaError(f"cannot load {_ROLE} '{name}': {hub.explanation(error)}") from error
    unfilled = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    missing = [key for key in unfilled if not _may_lack(model, key)]
    _refuse_missing(
        name, sorted(key.removeprefix(f"{model.base_model_prefix}.") for key in missing)
    )
    return trunk.train()


def _loader_and_config(architecture: Architecture, own_pooling: bool) -> tuple[Any, Any]:
    """Return the library's classifier without its last layer, if it has one, or the bare model.

    A model that also reads text, such as CLIP, has learned a pooling that its classifier ignores.
    """
    import transformers

    values = {key: value for key, value in _public(architecture).items() if key != _WIDTH}
    if own_pooling and values.get("model_type") == "vit_mae":
        values["model_type"] = "vit"  # the same encoder, which does not hide patches
    config = transformers.AutoConfig.for_model(**values)
    has_classifier = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if not (own_pooling and has_classifier) or hasattr(config, "vision_config"):
        return transformers.AutoModel, config
    config.num_labels = 0
    config.architectures = config.architectures or []  # which choose among DeiT's classifiers
    return transformers.AutoModelForImageClassification, config


def _may_lack(model: Any, key: str) -> bool:
    """Return whether a weight is unused, or that of a classifier's own norm, which starts plain."""
    if key not in model.state_dict():
        return True
    owner = model.get_submodule(key.rpartition(".")[0])
    is_classifier_s = "pooler." in key or owner not in model.base_model.modules()
    return is_classifier_s and isinstance(owner, nn.LayerNorm | nn.GroupNorm | nn.BatchNorm2d)


def _refuse_missing(name: str, missing: list[str]) -> None:
    if missing:
        raise DiscretaError(f"model.backbone '{name}' lacks weights: {first_few(missing, 3)}")


def input_settings(name: str) -> tuple[int, Any, Any, bool]:
    """Return the side, mean and deviation of the model's images, and if it takes any shape."""
    config = _read(name, "config.json")
    try:
        processor = _read(name, "preprocessor_config.json")
    except DiscretaError:
        processor = {}
    sizes = processor.get("crop_size"), processor.get("size"), config.get("image_size"), 224
    size = next(filter(None, sizes))
    side = min(filter(None, size.values())) if isinstance(size, dict) else size
    return side, processor.get("image_mean"), processor.get("image_std"), is_dinov2(config)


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
    if not isinstance(values := read_json(path := hub.model_file(name, file, _ROLE)), dict):
        raise DiscretaError(f"{path}: not a JSON object")
    return values
