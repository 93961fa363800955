"""Noticing whatever is set on a network later: FreeU, processors, LoRAs, hooks, other layers."""

import operator
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any

from torch import Tensor, nn

_LIBRARIES = {"builtins", "diffusers", "discreta", "torch"}
_PLAIN = {bool, float, int, str, type(None)}
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class NetworkState:
    """Every attribute of a network's layers and processors, as it is now.

    It lists no settings by name, so it also notices those that diffusers has yet to invent.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.has_users_code = any(_GLOBAL_HOOKS)
        """Whether a call runs code that may depend on more than these attributes."""
        self._containers: list[Iterable[Any]] = []
        self._empty: list[object] = [*_GLOBAL_HOOKS]  # most are, and these are quicker to check
        self._callables: dict[int, Any] = {}
        self._tensors: list[Tensor] = []
        self._visit([network])
        self._classes = set(map(type, self._callables.values()))
        self._contents = self._read()
        self._memory = self._addresses()

    def has_changed(self) -> bool:
        """A tensor's values do not count, because a graph reads them anew."""
        now = self._read()
        is_same = len(now) == len(self._contents) and all(map(operator.is_, now, self._contents))
        return not is_same or any(self._empty) or self._addresses() != self._memory

    def _read(self) -> list[Any]:
        code = (*map(type, self._callables.values()), *map(_method_of, self._classes))
        return [*chain.from_iterable(self._containers), *code]

    def _addresses(self) -> list[object]:
        return [(tensor.data_ptr(), tensor.dtype) for tensor in self._tensors]

    def _visit(self, container: Iterable[Any]) -> None:
        self._containers.append(container)  # a dictionary's view shows what it holds later too
        for value in container:
            if type(value) in _PLAIN:
                continue
            if isinstance(value, (dict, list)) and not value:
                self._empty.append(value)
            elif isinstance(value, dict):
                self._visit(value.values())
            elif isinstance(value, (list, tuple)):
                self._visit(value)
            elif isinstance(value, Tensor) and value.is_cuda:
                self._tensors.append(value)
            elif callable(value) and id(value) not in self._callables:
                self._callables[id(value)] = value
                self._visit_callable(value)

    def _visit_callable(self, value: Any) -> None:
        self.has_users_code |= not _libraries_of(value) <= _LIBRARIES
        if isinstance(value, type | FunctionType):
            return
        attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            # Those of diffusers count as a user's here: its caches keep a state from step to step.
            hooks = (*value._forward_hooks.values(), *value._forward_pre_hooks.values())
            is_hooked = any("discreta" not in _libraries_of(hook) for hook in hooks)
            self.has_users_code |= is_hooked or "forward" in attributes
        self._visit(attributes.values())


def _libraries_of(value: Any) -> set[str]:
    """Name the packages whose code runs when `value` is called. A class may have been patched."""
    if isinstance(value, partial):
        return _libraries_of(value.func)
    method = _method_of(type(value))
    return {
        str(getattr(own, "__module__", "builtins")).partition(".")[0] for own in (value, method)
    }


def _method_of(kind: Any) -> object:
    return kind.forward if issubclass(kind, nn.Module) else kind.__call__
