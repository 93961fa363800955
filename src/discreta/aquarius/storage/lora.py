"""LoRA files in diffusers' format, and the methods with which its models take them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.storage.hub import here_or_on_hub
from discreta.aquarius.storage.loaded import Adapter, Loaded
from discreta.errors import DiscretaError, first_few, first_line
from discreta.files import PathLike
from discreta.tensor_file import open_tensors

FILE_NAME = "pytorch_lora_weights.safetensors"
# diffusers has written `x.lora_A`, `x.lora.down` and `processor.x_lora.down` in turn.
_KEY = re.compile(r"(.+?)(?:[._]lora[._](A|B|down|up)\.weight)?(\.alpha)?")
_MODEL = re.compile(r"^(?:unet\.|transformer\.|base_model\.model\.)+")
Lora = PathLike | Mapping[str, Tensor]


class TakesLora:
    """diffusers' methods for adapters, without peft. Its own would pass packed layers by."""

    _loaded: Loaded

    def load_lora_adapter(
        self,
        pretrained_model_name_or_path_or_dict: Lora,
        prefix: str | None = None,
        hotswap: bool = False,
        *,
        adapter_name: str | None = None,
        weight_name: str | None = None,
        network_alphas: Mapping[str, float] | None = None,
        metadata: Mapping[str, Any] | None = None,
        low_cpu_mem_usage: bool = True,  # which it always is
        _pipeline: Any = None,
    ) -> None:
        """Add a LoRA from a file, a folder, a hub id or a dict, and make it the active one.

        With `prefix`, such as "unet", the tensors of other components are not this model's.
        """
        loaded, source = self._loaded, pretrained_model_name_or_path_or_dict
        tensors, stated = _read(source, weight_name)
        tensors |= {key: torch.tensor(alpha) for key, alpha in (network_alphas or {}).items()}
        if prefix:
            tensors = {key: value for key, value in tensors.items() if key.startswith(f"{prefix}.")}
            if not tensors and _pipeline is not None:
                return
        free = (f"default_{number}" for number in count())
        name = adapter_name or next(name for name in free if name not in loaded.adapters)
        if (name in loaded.adapters) != hotswap:
            state = "is no" if hotswap else "is already an"
            raise DiscretaError(f"there {state} adapter named {name!r}")
        try:
            adapter = _adapter(tensors, metadata or stated, loaded.adaptable)
        except (DiscretaError, AttributeError, TypeError, re.error) as error:
            where = "the LoRA" if isinstance(source, Mapping) else source
            raise DiscretaError(f"{where}: {first_line(error)}") from error
        loaded.adapt(self, loaded.adapters | {name: adapter}, {name: 1.0})

    def set_adapters(
        self, adapter_names: str | Sequence[str], weights: float | Sequence[float] | None = None
    ) -> None:
        """Make these adapters the active ones, each times its weight."""
        names = self._known(adapter_names)
        given: Any = weights if isinstance(weights, Sequence) else [weights] * len(names)
        factors = [1.0 if weight is None else weight for weight in given]
        is_plain = all(isinstance(f, int | float) and math.isfinite(f) for f in factors)
        if len(factors) != len(names) or not is_plain:
            raise DiscretaError(f"give one number for each of {names}, and not {weights}")
        self._loaded.adapt(self, self._loaded.adapters, dict(zip(names, factors, strict=True)))

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        loaded, gone = self._loaded, self._known(adapter_names)
        adapters = {name: value for name, value in loaded.adapters.items() if name not in gone}
        active = {name: value for name, value in loaded.active.items() if name not in gone}
        loaded.adapt(self, adapters, active)

    def unload_lora(self) -> None:
        self._loaded.adapt(self, {}, {})

    def active_adapters(self) -> list[str]:
        return list(self._loaded.active)

    @property
    def peft_config(self) -> dict[str, None]:
        """The adapters' names, where a stock pipeline looks for them."""
        return dict.fromkeys(self._loaded.adapters)

    def fuse_lora(self, *_: Any, **__: Any) -> None:
        raise DiscretaError(
            "a packed model keeps a LoRA beside its weights, and cannot merge or train it; use "
            "set_adapters to choose and weigh adapters, and set_adapters([]) for none"
        )

    add_adapter = disable_lora = disable_adapters = enable_lora = enable_adapters = fuse_lora
    set_adapter = set_adapters

    def _known(self, names: str | Sequence[str]) -> list[str]:
        listed, known = [names] if isinstance(names, str) else list(names), self._loaded.adapters
        if unknown := [name for name in listed if name not in known]:
            raise DiscretaError(f"no adapter is named {first_few(unknown)}; there are {[*known]}")
        return listed


def _read(source: Lora, weight_name: str | None) -> tuple[dict[str, Tensor], Any]:
    """Return a LoRA's tensors, and the settings that its file states."""
    if isinstance(source, Mapping):
        return dict(source), {}
    path = here_or_on_hub(source, [weight_name or FILE_NAME])
    path = path / (weight_name or FILE_NAME) if weight_name or path.is_dir() else path
    with open_tensors(path) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        stated = (file.metadata() or {}).get("lora_adapter_metadata", "{}")
    try:
        return tensors, json.loads(stated)
    except ValueError as error:
        raise DiscretaError(f"{path}: the LoRA's settings are not JSON") from error


def _adapter(
    tensors: Mapping[str, Tensor], stated: Mapping[str, Any], shapes: Mapping[str, torch.Size]
) -> Adapter:
    by_layer: dict[str, dict[str, Tensor]] = {}
    unknown = []
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(_MODEL.sub("", key).replace(".processor.", "."))
        name = re.sub(r"\.to_out$", ".to_out.0", match[1]) if match else ""
        if match and name in shapes and (match[2] or match[3]):
            part = "alpha" if match[3] else "down" if match[2] in ("A", "down") else "up"
            by_layer.setdefault(name, {})[part] = tensor.detach().to("cpu", torch.float32)
        else:
            unknown.append(key)
    if unknown or not tensors:
        raise DiscretaError(
            f"it holds {first_few(unknown, 2) or 'nothing for this model'}. A packed model takes "
            "a plain LoRA in diffusers' format, for its own Linear and Conv2d layers alone"
        )
    settings = {_MODEL.sub("", key): value for key, value in stated.items()}
    return {name: _factors(name, parts, shapes[name], settings) for name, parts in by_layer.items()}


def _factors(
    name: str, parts: Mapping[str, Tensor], shape: torch.Size, settings: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Return a layer's `down` and `up`, with the LoRA's own scale in the latter."""
    down, up = (torch.atleast_1d(parts.get(key, torch.empty(0))) for key in ("down", "up"))
    rank, ones = len(down), (1,) * (len(shape) - 2)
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
