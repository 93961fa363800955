"""The methods with which diffusers' models take LoRAs."""

import math
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from torch import nn

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.packed_state import PackedState
from discreta.aquarius.storage.lora_file import Lora, LoraFile
from discreta.errors import DiscretaError, first_few, first_line


class _Outlined(OrderedDict[str, Any]):
    """Flux's pipelines look up each weight that a LoRA adapts, if only to learn its shape."""

    model: nn.Module

    def __missing__(self, key: str) -> Any:
        layer = dict(self.model.named_modules()).get(key.removesuffix(".weight"))
        if not (key.endswith(".weight") and isinstance(layer, PackedLayer)):
            raise KeyError(key)
        return layer.weight

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


class TakesLora:
    """diffusers' methods for adapters, without peft. Its own would pass packed layers by."""

    _packed_state: PackedState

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
        state = self._packed_state
        source = pretrained_model_name_or_path_or_dict
        free = (f"default_{number}" for number in count())
        name = adapter_name or next(name for name in free if name not in state.adapters)
        try:
            lora = LoraFile.read(source, weight_name, getattr(self, "config", {}))
            alphas = lora.alphas | dict(network_alphas or {})
            lora = replace(lora, alphas=alphas, settings=dict(metadata or lora.settings))
            if _pipeline is not None:  # which loads the text encoders' tensors itself
                lora = lora.without("text_encoder")
                if not lora.tensors:
                    return
            adapter = (lora.of_component(prefix) if prefix else lora).adapter(state.adaptable)
        except (DiscretaError, AttributeError, TypeError, ValueError, re.error) as error:
            where = "the LoRA" if isinstance(source, Mapping) else source
            cause = first_line(error).removeprefix(f"{where}: ")
            raise DiscretaError(f"{where}: {cause}") from error
        if (name in state.adapters) != hotswap:
            there = "is no" if hotswap else "is already an"
            raise DiscretaError(f"there {there} adapter named {name!r}")
        state.adapt(self, state.adapters | {name: adapter}, {name: 1.0})

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)  # type: ignore[misc]
        if args or "destination" in kwargs:
            return state
        outlined = _Outlined(state)
        vars(outlined).update(vars(state), model=self)
        return outlined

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
        self._packed_state.adapt(
            self, self._packed_state.adapters, dict(zip(names, factors, strict=True))
        )

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        state = self._packed_state
        gone = self._known(adapter_names)
        adapters = {name: value for name, value in state.adapters.items() if name not in gone}
        active = {name: value for name, value in state.active.items() if name not in gone}
        state.adapt(self, adapters, active)

    def unload_lora(self) -> None:
        self._packed_state.adapt(self, {}, {})

    def active_adapters(self) -> list[str]:
        return list(self._packed_state.active)

    @property
    def peft_config(self) -> dict[str, None]:
        """The adapters' names, where a stock pipeline looks for them."""
        return dict.fromkeys(self._packed_state.adapters)

    def fuse_lora(self, *_: Any, **__: Any) -> None:
        raise DiscretaError(
            "a packed model keeps a LoRA beside its weights, and cannot merge, train or save it; "
            "use set_adapters to choose and weigh adapters, and set_adapters([]) for none"
        )

    add_adapter = disable_lora = disable_adapters = enable_lora = enable_adapters = fuse_lora
    unfuse_lora = save_lora_adapter = fuse_lora
    set_adapter = set_adapters

    def _known(self, names: str | Sequence[str]) -> list[str]:
        listed, known = (
            [names] if isinstance(names, str) else list(names),
            self._packed_state.adapters,
        )
        if unknown := [name for name in listed if name not in known]:
            raise DiscretaError(f"no adapter is named {first_few(unknown)}; there are {[*known]}")
        return listed
