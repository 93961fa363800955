"""Making any module low-bit: which of its layers can be, and why the others cannot."""

import dis
import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import TypeVar

import torch
from torch import nn

from discreta.aquarius.lowbit.exact import exactly, own_group_size
from discreta.aquarius.lowbit.layers import (
    Layer,
    LowBit,
    LowBitConv2d,
    LowBitLinear,
    swap_layers,
    weight_layers,
)
from discreta.aquarius.lowbit.quantizer import USUAL_GROUP_SIZE, Quantizer
from discreta.errors import DiscretaError, first_few

Module = TypeVar("Module", bound=nn.Module)
MAX_GROUP_SIZE = 2**16
_PLAIN = (nn.Linear, nn.Conv2d, LowBitLinear, LowBitConv2d)


def make_lowbit(
    module: Module, mode: str = "ternary", group_size: int | None = None, skip: Iterable[str] = ()
) -> Module:
    """Swap the Linear and Conv2d layers of `module` for low-bit ones, in place, and return it.

    Names and parameters stay the same. `skip` leaves out the layers whose path holds one of its
    entries, such as "head", "blocks.0" or "*_proj". A warning lists those that cannot be swapped.

    Weights that are ternary or binary already compute what they did. Without `group_size`, it is
    128, or a smaller one if their scales need it.
    """
    size = USUAL_GROUP_SIZE if group_size is None else group_size
    if mode not in ("ternary", "binary"):
        raise DiscretaError(f"unknown mode {mode!r}; choose ternary or binary")
    if not isinstance(size, int) or not 1 <= size <= MAX_GROUP_SIZE:
        raise DiscretaError(f"a group has from 1 to 65,536 weights, not {group_size}")
    if isinstance(module, Layer):
        raise DiscretaError("a layer cannot be swapped in place; put it in an nn.Sequential")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    paths = [name for name, _ in module.named_modules()]
    if unused := [p for p in patterns if not any(_holds(path, p) for path in paths)]:
        raise DiscretaError(f"skip names no part of this module: {first_few(unused)}")
    by_obstacle = defaultdict(list)
    for name, obstacle in obstacles(module).items():
        if not any(_holds(name, pattern) for pattern in patterns):
            by_obstacle[obstacle].append(name)
    layers = weight_layers(module)
    chosen = {name: layers[name] for name in by_obstacle.pop(None, [])}
    left = "; ".join(f"{', '.join(names)} ({why})" for why, names in by_obstacle.items())
    if not chosen:
        remark = f": {left}" if left else ""
        raise DiscretaError(f"this module has no layer to make low-bit{remark}")
    plain = {name: layer.weight for name, layer in chosen.items() if not isinstance(layer, LowBit)}
    size = own_group_size(plain, mode, size)
    if group_size not in (None, size):
        raise DiscretaError(
            f"this module is {mode} already, and groups of {group_size} would change it; leave "
            f"group_size out, or give {size}"
        )
    _make_latent(chosen, mode, size)
    swap_layers(chosen.values(), Quantizer(mode, size))
    if left:
        warnings.warn(f"these layers cannot be low-bit, and are left: {left}", stacklevel=2)
    return module


@torch.no_grad()
def _make_latent(layers: Mapping[str, Layer], mode: str, group_size: int) -> None:
    """Give each layer that has codes and scales of its own the weight that quantizes to them."""
    for layer in layers.values():
        if isinstance(layer, LowBit):
            found = None if type(layer.quantizer) is Quantizer else layer.quantized()
        else:
            found = exactly(layer.weight, mode, group_size)
        if found:
            # In new memory: the old may be that of the caller's state dict.
            latent = found.latent_weight(layer.weight.dtype)
            layer.weight.data = torch.empty_like(layer.weight).copy_(latent)


def swappable(model: nn.Module) -> dict[str, Layer]:
    """Return the layers that another can stand in for, without the rest of the model noticing."""
    names = [name for name, obstacle in obstacles(model).items() if obstacle is None]
    return {name: model.get_submodule(name) for name in names}  # type: ignore[misc]


def obstacles(model: nn.Module) -> dict[str, str | None]:
    """Return, for each Linear and each convolution, why it cannot be low-bit, or None if it can."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    found: dict[str, str | None] = {}
    for name, layer in model.named_modules():
        if name and isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            parent, _, own = name.rpartition(".")
            kind: type = type(model.get_submodule(parent))
            if any(uses[id(weight)] > 1 for weight in layer.parameters()):
                found[name] = "shared weights"
            elif own in _read_directly(kind):
                found[name] = "the parent reads the weight itself"
            else:
                found[name] = _obstacle(layer)
    return found


def _obstacle(layer: nn.Module) -> str | None:
    if type(layer) not in _PLAIN:
        return f"of the class {type(layer).__name__}"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "hooked"
    if isinstance(layer, nn.Conv2d):
        left, right, top, bottom = layer._reversed_padding_repeated_twice
        if layer.groups > 1:
            return "grouped"
        if layer.padding_mode != "zeros" or (left, top) != (right, bottom):
            return "not padded evenly with zeros"
    return None


@cache
def _read_directly(kind: type) -> frozenset[str]:
    """Return each `child` for which `forward`, or a method that it calls, uses `child.weight`.

    Such code would bypass the quantizer in training, and find no weight in the packed model.
    """
    children, seen, pending = set(), set(), ["forward"]
    while pending:
        seen.add(method := pending.pop())
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
            if inspect.isfunction(function := vars(base).get(method)):
                steps = dis.get_instructions(inspect.unwrap(function))
                names = [step.argval if step.opcode in dis.hasname else None for step in steps]
                pending += {name for name in names if name and name not in seen}
                for child, attribute, then in zip(names, names[1:], names[2:], strict=False):
                    if attribute == "weight" and then not in ("dtype", "device", "shape"):
                        children.add(child)
    return frozenset(filter(None, children))


def _holds(path: str, pattern: str) -> bool:
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")
