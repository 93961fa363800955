"""Putting a fused block in the place of a stock one, and knowing when it must not run fused."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from discreta.aquarius.lowbit.backends.native import replay

_Outline = dict[str, tuple[type, "_Outline"] | None]
"""The class and the outline of each child, or None for one that may be replaced."""


class StandIn(nn.Module):
    """The base of a subclass that takes the place of a stock block, and computes the same.

    `native` uses each such class that has been imported.
    """

    stock: type
    replaceable: tuple[str, ...] = ()
    """The paths' ends of parts that it calls whatever they are, such as outputs computed ahead."""
    _outline: _Outline

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the stock block's parts, which have no types

    @staticmethod
    def covers(block: Any) -> bool:
        raise NotImplementedError

    def can_fuse(self) -> bool:
        """Whether nothing would notice that the block's parts are not called one by one."""
        return not (
            torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
            or self.training  # with dropout
            or torch.is_autocast_enabled("cpu")
        ) and _is_untouched(self, self._outline)


def swap_blocks(model: nn.Module, *kinds: type[StandIn]) -> None:
    """Change the class of each block that one of `kinds` covers. All else about it stays."""
    for block in reversed(list(model.modules())[1:]):  # parts first, as an outline has their class
        for kind in kinds:
            if type(block) is kind.stock and _is_covered(block, kind):
                block.__class__ = kind
                vars(block)["_outline"] = dict(_parts(block, kind.replaceable))


def restore_blocks(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, StandIn):
            replay.forget(block)
            del block._outline
            block.__class__ = block.stock


def _is_covered(block: nn.Module, kind: type[StandIn]) -> bool:
    try:
        return kind.covers(block)
    except (AttributeError, LookupError, TypeError):  # another version of diffusers, or an edit
        return False


def _parts(
    module: nn.Module, replaceable: tuple[str, ...], path: str = ""
) -> Iterator[tuple[str, tuple[type, _Outline] | None]]:
    for name, child in module._modules.items():
        own = f"{path}.{name}"
        if own.endswith(replaceable):
            yield name, None
        elif child is not None:
            yield name, (type(child), dict(_parts(child, replaceable, own)))


def _is_untouched(module: nn.Module, outline: _Outline | None) -> bool:
    """Whether no part has a hook or a `forward` of its own, and none has been replaced."""
    for name, child in module._modules.items():
        if child is None:
            continue
        if child._forward_hooks or child._forward_pre_hooks or "forward" in child.__dict__:
            return False
        if outline is not None and name not in outline:
            return False
        expected = None if outline is None else outline[name]
        if expected is not None and type(child) is not expected[0]:
            return False
        if child._modules and not _is_untouched(child, None if expected is None else expected[1]):
            return False
    return True
