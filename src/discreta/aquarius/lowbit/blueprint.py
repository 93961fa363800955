"""The description of a low-bit model, apart from its weights and from any file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from discreta.aquarius.lowbit.custom import (
    CustomQuantizer,
    GroupFunction,
    not_given,
    quantizer_with,
)
from discreta.aquarius.lowbit.exact import exactly, own_group_size
from discreta.aquarius.lowbit.layers import Layer, low_bit_layers, swap_layers, weight_layers
from discreta.aquarius.lowbit.quantizer import MODES, Quantized, Quantizer
from discreta.aquarius.lowbit.scales import LOG_SCALES, LearnedScales
from discreta.aquarius.lowbit.selection import MAX_GROUP_SIZE, swappable
from discreta.errors import DiscretaError, first_few

MAX_TENSORS = 10_000  # Stable Diffusion XL's UNet has 1,680


@dataclass(frozen=True)
class Family:
    """A class of model, and the roles of its layers. A role names any part of a layer's path."""

    model_class: Callable[..., Any] | None
    """None for a module that only its owner's code can build."""
    check_config: Callable[[Mapping[str, Any]], None] | None = None
    """Raises for a config that is past the limits."""
    full_precision: frozenset[str] = frozenset()
    """The layers that are not low-bit, unless a blueprint lists them."""
    compactable: frozenset[str] = frozenset()
    """Those of them that lose next to nothing in 8 bits."""
    is_foreign: bool = False
    """Whether it is none of Aquarius's own networks, so that nothing is known of its `forward`."""
    header: Mapping[str, str | None] = field(default_factory=dict, compare=False)
    """What a file says to name this family."""


ANY_MODULE = Family(None, is_foreign=True, header={"class": None})


@dataclass(frozen=True)
class Blueprint:
    family: Family
    config: dict[str, Any]
    """The keywords of the family's class."""
    mode: str = "ternary"
    group_size: int = 128
    layers: dict[str, list[int]] | None = None
    """The low-bit layers with their weights' shapes, if they are not the family's usual ones."""
    quantizer: GroupFunction | None = None
    """A user's own. Latent weights mean nothing without it; packed ones do not need it."""

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise DiscretaError(f"unknown mode {self.mode!r}; choose {', '.join(MODES)}")
        if not 1 <= self.group_size <= MAX_GROUP_SIZE:
            raise DiscretaError(f"a group has from 1 to 65,536 weights, not {self.group_size}")
        if self.quantizer is not None and self.mode == "float":
            raise DiscretaError("a quantizer needs the mode ternary or binary, and this is float")
        if self.family.check_config:
            self.family.check_config(self.config)

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Return the blueprint of any module that holds latent weights, which names no class."""
        low_bit = low_bit_layers(model)
        kinds = {(layer.quantizer.mode, layer.quantizer.group_size) for layer in low_bit.values()}
        if len(kinds) > 1:
            raise DiscretaError(f"a file has one mode and group size, and this has {sorted(kinds)}")
        layers = {name: list(layer.weight.shape) for name, layer in low_bit.items()}
        if not kinds:
            return cls(ANY_MODULE, {}, "float")
        functions = [getattr(layer.quantizer, "function", None) for layer in low_bit.values()]
        is_one = all(function is functions[0] for function in functions)
        return cls(ANY_MODULE, {}, *kinds.pop(), layers, functions[0] if is_one else not_given)

    def header(self) -> dict[str, Any]:
        """Return this as files and run records state it."""
        header = {"unet": self.config, "mode": self.mode, "group_size": self.group_size}
        listed = {} if self.layers is None else {"layers": self.layers}
        custom = {} if self.quantizer is None else {"quantizer": "custom"}
        return {**header, **self.family.header, **listed, **custom}

    @property
    def layer_quantizer(self) -> Quantizer:
        return quantizer_with(self.quantizer, self.mode, self.group_size)

    def quantizer_of(self, weights: Mapping[str, Tensor], name: str, layer: Layer) -> Quantizer:
        """Return the quantizer with which the layer `name` had these latent `weights`."""
        if f"{name}.{LOG_SCALES}" in weights:
            return LearnedScales(self.mode, self.group_size)
        own = getattr(layer, "quantizer", None)
        return own if isinstance(own, CustomQuantizer) else self.layer_quantizer

    def trains_on(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether these latent `weights` mean the same in the model that `build` returns."""
        return not any(key.endswith(LOG_SCALES) for key in weights)

    def build(self, with_weights: bool = True) -> Any:
        """Return the model to train, with fresh latent weights or else as a `shell`."""
        model = self._model_class()(**self.config) if with_weights else self.shell()
        swap_layers(self.low_bit(model).values(), self.layer_quantizer)
        return model

    def skeleton(self) -> Any:
        """Return the model with plain layers, on the meta device, where it takes no memory."""
        with torch.device("meta"), _MetaWeights():
            return self._model_class()(**self.config)

    def shell(self, subclass: Callable[..., Any] | None = None) -> Any:
        """Return a skeleton whose tables are real: position embeddings, say, which no file has."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), _MetaWeights():
            return (subclass or self._model_class())(**self.config)

    def low_bit(self, model: nn.Module) -> dict[str, Layer]:
        """Return the layers of `model` whose weights are, or are to be, low-bit."""
        if self.mode == "float":
            return {}
        found = swappable(model) if self.family.is_foreign or self.layers else weight_layers(model)
        if self.layers is None:
            kept = self.family.full_precision
            return {name: m for name, m in found.items() if kept.isdisjoint(name.split("."))}
        shapes = {name: list(layer.weight.shape) for name, layer in found.items()}
        if wrong := [name for name in self.layers if shapes.get(name) != self.layers[name]]:
            raise DiscretaError(
                f"low-bit layers are missing, misshapen or not plain: {first_few(wrong, 3)}"
            )
        return {name: found[name] for name in self.layers}

    def fitted(self, weights: Mapping[str, Tensor]) -> Self:
        """Return this with smaller groups, if those of a float model's `weights` are so already."""
        own = {name: weights[f"{name}.weight"] for name in self.low_bit(self.skeleton())}
        return replace(self, group_size=own_group_size(own, self.mode, self.group_size))

    def exact(self, weights: Mapping[str, Tensor]) -> dict[str, Quantized]:
        """Return the layers that are low-bit already in a float model's `weights`."""
        return {
            name: found
            for name in self.low_bit(self.skeleton())
            if (found := exactly(weights[f"{name}.weight"], self.mode, self.group_size))
        }

    def latent(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a float model's `weights` as latent ones, which keep the `exact` layers so."""
        exact = self.exact(weights)
        latent = self.layer_quantizer.latent_weight
        return {
            **weights,
            **{f"{name}.weight": latent(exact[name], torch.float32) for name in exact},
        }

    def _model_class(self) -> Callable[..., Any]:
        if self.family.model_class is None:
            raise DiscretaError(
                "this file holds a module that is no model of diffusers, and a file names no other "
                "code; build the module, and pass it as load_packed(path, into=module)"
            )
        return self.family.model_class


class _MetaWeights(TorchFunctionMode):
    """Puts on the meta device what `torch.empty` makes, which is how layers make their weights."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            self.count += 1
            kwargs = {**(kwargs or {}), "device": "meta"}
        if self.count > MAX_TENSORS:
            raise DiscretaError(f"the model is beyond the limit of {MAX_TENSORS:,} tensors")
        return func(*args, **(kwargs or {}))
