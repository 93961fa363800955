"""A LoRA as diffusers reads it, checked against a model, and with its own scale applied."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from diffusers.utils import convert_unet_state_dict_to_peft
from torch import Tensor

from discreta.aquarius.lowbit.packed_state import Adapter
from discreta.errors import DiscretaError, first_few, first_line
from discreta.files import PathLike, parse_json, read_json
from discreta.hub import here_or_on_hub
from discreta.tensor_file import open_tensors

Lora = PathLike | Mapping[str, Tensor]
_USUAL_NAME = "pytorch_lora_weights.safetensors"
_PEFT_NAME = "adapter_model.safetensors"
_SETTINGS_KEY = "lora_adapter_metadata"
_PEFT_CONFIG = "adapter_config.json"
_MODEL = re.compile(r"^(?:unet\.|transformer\.|base_model\.model\.)+")
_PLAIN_ONLY = "A packed model takes a plain LoRA, for its own Linear and Conv2d layers alone"


@dataclass(frozen=True)
class LoraFile:
    tensors: dict[str, Tensor]
    alphas: dict[str, float]
    """Those of single layers, as kohya's files have them."""
    settings: dict[str, Any]
    """The keys of PEFT's `LoraConfig`."""

    @classmethod
    def read(cls, source: Lora, weight_name: str | None, model_config: Any) -> Self:
        from diffusers.loaders import StableDiffusionLoraLoaderMixin  # imports transformers' models

        found = dict(source) if isinstance(source, Mapping) else find_lora(source, weight_name)
        refuse_dora(found)
        # diffusers would choose a reader by the file's name, and so might unpickle it.
        stored, settings = _contents(found) if isinstance(found, Path) else (found, {})
        try:
            tensors, alphas = StableDiffusionLoraLoaderMixin.lora_state_dict(
                stored, unet_config=model_config if "layers_per_block" in model_config else None
            )
        except Exception as error:  # it raises errors of many families
            raise DiscretaError(f"diffusers cannot read it: {first_line(error)}") from error
        return cls(tensors, alphas or {}, settings)

    def of_component(self, prefix: str) -> Self:
        def own(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if key.startswith(f"{prefix}.")}

        general = {key: value for key, value in self.settings.items() if "." not in key}
        return type(self)(own(self.tensors), own(self.alphas), general | own(self.settings))

    def without(self, prefix: str) -> Self:
        def others(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if not key.startswith(prefix)}

        return type(self)(others(self.tensors), others(self.alphas), others(self.settings))

    def adapter(self, shapes: Mapping[str, torch.Size]) -> Adapter:
        """Return the factors for a model whose layers have these `shapes`."""
        by_layer: dict[str, dict[str, Tensor]] = {}
        unknown = []
        alphas = {key: torch.tensor(alpha) for key, alpha in self.alphas.items()}
        for key, tensor in convert_unet_state_dict_to_peft(self.tensors | alphas).items():
            name, _, part = _MODEL.sub("", key).removesuffix(".alpha").partition(".lora_")
            part = "alpha" if key.endswith(".alpha") else part
            if name in shapes and part in ("A.weight", "B.weight", "alpha"):
                by_layer.setdefault(name, {})[part] = tensor.detach().to("cpu", torch.float32)
            else:
                unknown.append(key)
        if unknown or not by_layer:
            found = first_few(unknown, 2) or "nothing for this model"
            raise DiscretaError(f"it holds {found}. {_PLAIN_ONLY}")
        settings = {_MODEL.sub("", key): value for key, value in self.settings.items()}
        return {name: _factors(name, by_layer[name], shapes[name], settings) for name in by_layer}


def find_lora(source: PathLike, weight_name: str | None = None) -> Path:
    """Return the file that is named, or else a folder's usual file, or else its only one."""
    names = [weight_name] if weight_name else [_USUAL_NAME, _PEFT_NAME]
    path = here_or_on_hub(source, [*names, _PEFT_CONFIG])
    if weight_name or not path.is_dir():
        return path / (weight_name or "")
    if usual := [path / name for name in names if (path / name).is_file()]:
        return usual[0]
    files = sorted(here_or_on_hub(source, ["*.safetensors"]).glob("[!.]*.safetensors"))
    if len(files) != 1:
        found = first_few([file.name for file in files]) or "no .safetensors file"
        raise DiscretaError(f"it holds {found}; name the LoRA's file with weight_name")
    return files[0]


def refuse_dora(lora: Path | Mapping[str, Tensor]) -> None:
    """diffusers would drop a DoRA's magnitudes, and load the rest."""
    if magnitudes := [key for key in _keys(lora) if "dora_scale" in key]:
        raise DiscretaError(f"it holds {first_few(magnitudes, 2)}. {_PLAIN_ONLY}")


def _keys(source: Path | Mapping[str, Tensor]) -> list[str]:
    if not isinstance(source, Path):
        return list(source)
    with open_tensors(source) as file:
        return file.keys()


def _contents(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a file's tensors, and the settings that diffusers or PEFT saved with them."""
    with open_tensors(path) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        settings = parse_json((file.metadata() or {}).get(_SETTINGS_KEY, "{}"), path)
    return tensors, settings or _peft_settings(path)


def _peft_settings(file: Path) -> dict[str, Any]:
    """PEFT keeps its settings beside the file."""
    config = file.with_name(_PEFT_CONFIG)
    is_another_s = file.name != _PEFT_NAME and file.with_name(_PEFT_NAME).exists()
    return read_json(config) if config.is_file() and not is_another_s else {}


def _factors(
    name: str, parts: Mapping[str, Tensor], shape: torch.Size, settings: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Return a layer's `down` and `up`, with the LoRA's own scale in the latter."""
    down, up = (torch.atleast_1d(parts.get(f"{key}.weight", torch.empty(0))) for key in "AB")
    rank = len(down)
    ones = (1,) * (len(shape) - 2)
    if not rank or (down.shape, up.shape) != ((rank, *shape[1:]), (shape[0], rank, *ones)):
        raise DiscretaError(
            f"its factors {list(up.shape)} and {list(down.shape)} do not fit {name}, which is "
            f"{list(shape)}; it is for another model"
        )
    patterns = (settings.get("alpha_pattern") or {}).items()
    special = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", name))
    alpha = parts.get("alpha", next(special, settings.get("lora_alpha", rank)))
    up = up * (alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))
    if not (down.isfinite().all() and up.isfinite().all()):
        raise DiscretaError(f"its factors for {name} are not finite")
    return down.clone(), up
