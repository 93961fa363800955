"""Bringing a call's tensors to the type that a packed model computes in, and its result back."""

from collections.abc import Iterable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

_POSITIONS = ("_ids", "rotary_emb")
"""The ends of the names of arguments that hold positions, which 16 bits would round."""


def cast(value: Any, dtype: torch.dtype, channels_last: bool = False) -> Any:
    """Return `value` with its features in `dtype`, also those in lists, tuples and dicts.

    Tensors of one axis, such as timesteps, keep their type: bf16 lacks 999.
    """
    if _is_features(value):
        turns = channels_last and value.ndim == 4
        layout = torch.channels_last if turns else torch.preserve_format
        return value.detach().to(dtype, memory_format=layout)
    if type(value) in (list, tuple):
        return type(value)([cast(item, dtype, channels_last) for item in value])
    if type(value) is dict or (isinstance(value, dict) and is_dataclass(value)):  # a model's output
        items = {
            key: item if str(key).endswith(_POSITIONS) else cast(item, dtype, channels_last)
            for key, item in value.items()
        }
        return items if type(value) is dict else type(value)(**items)
    return value


def callers_type(arguments: Iterable[Any]) -> torch.dtype | None:
    """Return the type of the first features among `arguments`, unless autocast chooses types."""
    for value in arguments:
        if _is_features(value):
            return None if torch.is_autocast_enabled(value.device.type) else value.dtype
    return None


def _is_features(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim >= 2
