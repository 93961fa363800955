"""The description of a low-bit model, apart from its weights and from any file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from discreta.aquarius.lowbit.layers import Layer, make_low_bit, weight_layers
from discreta.aquarius.lowbit.quantizer import MODES
from discreta.errors import DiscretaError


@dataclass(frozen=True)
class Family:
    """A class of model, and the roles of its layers. A role names any part of a layer's path."""

    model_class: Callable[..., Any]
    check_config: Callable[[Mapping[str, Any]], None]
    """Raises for a config that is past the limits."""
    full_precision: frozenset[str]
    """The layers that are never low-bit."""
    compactable: frozenset[str]
    """Those of them that lose next to nothing in 8 bits."""


@dataclass(frozen=True)
class Blueprint:
    family: Family
    config: dict[str, Any]
    """The keywords of the family's class."""
    mode: str = "ternary"
    group_size: int = 128

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise DiscretaError(f"unknown mode {self.mode!r}; choose {', '.join(MODES)}")
        if not 1 <= self.group_size <= 2**16:
            raise DiscretaError(f"a group has from 1 to 65,536 weights, not {self.group_size}")
        self.family.check_config(self.config)

    def build(self) -> Any:
        """Return the model to train, with fresh latent weights."""
        model = self.family.model_class(**self.config)
        make_low_bit(model, self.low_bit(model), self.mode, self.group_size)
        return model

    def skeleton(self, subclass: Callable[..., Any] | None = None) -> Any:
        """Return the model with plain layers, on the meta device, where it takes no memory."""
        with torch.device("meta"):
            return (subclass or self.family.model_class)(**self.config)

    def low_bit(self, model: nn.Module) -> dict[str, Layer]:
        """Return the layers of `model` whose weights are, or are to be, low-bit."""
        return {
            name: layer
            for name, layer in weight_layers(model).items()
            if self.mode != "float" and self.family.full_precision.isdisjoint(name.split("."))
        }

    def is_compactable(self, key: str) -> bool:
        return not self.family.compactable.isdisjoint(key.split("."))
