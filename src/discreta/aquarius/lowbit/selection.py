"""Making any module low-bit: which of its layers can be, and why the others cannot."""

import dis
import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.attention import OpenAttention
from discreta.aquarius.lowbit.calibration import calibrate
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.custom import GroupFunction, quantizer_with
from discreta.aquarius.lowbit.exact import exactly, own_group_size
from discreta.aquarius.lowbit.layers import (
    LOW_BIT_FORMS,
    Layer,
    LowBit,
    low_bit_layers,
    swap_layers,
    weight_layers,
)
from discreta.aquarius.lowbit.quantizer import USUAL_GROUP_SIZE, Quantizer
from discreta.aquarius.lowbit.scales import LearnedScales
from discreta.errors import DiscretaError, first_few

Module = TypeVar("Module", bound=nn.Module)
MAX_GROUP_SIZE = 2**16
_PLAIN = (*LOW_BIT_FORMS, *LOW_BIT_FORMS.values())
_WEIGHTS = ("weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def make_lowbit(
    module: Module,
    mode: str = "ternary",
    group_size: int | None = None,
    skip: Iterable[str] = (),
    quantizer: GroupFunction | None = None,
    calibration: Iterable[Any] | None = None,
) -> Module:
    """Swap the Linear and Conv2d layers of `module` for low-bit ones, in place, and return it.

    Names and parameters stay the same. `skip` leaves out the layers whose path holds one of its
    entries, such as "head", "blocks.0" or "*_proj". A warning lists those that cannot be swapped.

    Weights that are ternary or binary already compute what they did. Without `group_size`, it is
    128, or a smaller one if their scales need it.

    `quantizer` takes weights [G, group size], and returns their codes, in that shape, and G scales.
    The gradient passes straight through it.

    `calibration` holds batches of inputs: tensors, tuples of arguments or dicts of keywords. A
    trained module is then rounded so as to keep its output for such inputs, and the layers that
    stay in full precision are refitted to that end.
    """
    size = USUAL_GROUP_SIZE if group_size is None else group_size
    if mode not in ("ternary", "binary"):
        raise DiscretaError(f"unknown mode {mode!r}; choose ternary or binary")
    if not isinstance(size, int) or not 1 <= size <= MAX_GROUP_SIZE:
        raise DiscretaError(f"a group has from 1 to 65,536 weights, not {group_size}")
    if isinstance(module, Layer):
        raise DiscretaError("a layer cannot be swapped in place; put it in an nn.Sequential")
    with opened(module):
        chosen, left = _chosen(module, [skip] if isinstance(skip, str) else list(skip))
        plain = {n: layer.weight for n, layer in chosen.items() if not isinstance(layer, LowBit)}
        size = own_group_size(plain, mode, size)
        if group_size not in (None, size):
            raise DiscretaError(
                f"this module is {mode} already, and groups of {group_size} would change it; leave "
                f"group_size out, or give {size}"
            )
        taken = quantizer_with(quantizer, mode, size)
        for layer in chosen.values():
            if quantizer is not None and not layer.weight.is_meta:
                taken.quantize(layer.weight)  # so that a bad one is refused before any change
        if calibration is not None:
            _calibrate(module, chosen, taken, calibration)
        _make_latent(chosen.values(), taken)
        swap_layers(chosen.values(), taken)
    if left:
        warnings.warn(f"these layers cannot be low-bit, and are left: {left}", stacklevel=2)
    return module


def _chosen(module: nn.Module, patterns: list[str]) -> tuple[dict[str, Layer], str]:
    """Return the layers to swap, and a list of those that cannot be, with the reasons."""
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
    return chosen, left


def _calibrate(
    module: nn.Module, chosen: dict[str, Layer], quantizer: Quantizer, batches: Iterable[Any]
) -> None:
    """Give the `chosen` layers weights that are exactly low-bit, and refit the other layers."""
    if type(quantizer) is not Quantizer:
        raise DiscretaError("calibration chooses the codes and scales, so it takes no quantizer")
    if low_bit_layers(module):
        raise DiscretaError("calibration needs the original module, and this is low-bit already")
    if isinstance(batches, Tensor | Mapping) or not (calls := list(map(Call.of, batches))):
        raise DiscretaError("calibration takes a list of batches, such as images.split(16)")
    kind = quantizer.mode, quantizer.group_size
    layers = {name: m for name, m in swappable(module).items() if not exactly(m.weight, *kind)}
    if low_bit := [name for name in chosen if name in layers]:
        calibrate(module, calls, layers, low_bit, *kind)


@torch.no_grad()
def _make_latent(layers: Iterable[Layer], quantizer: Quantizer) -> None:
    """Give each layer that has codes and scales of its own the weight that quantizes to them."""
    for layer in layers:
        if isinstance(layer, LowBit):
            found = layer.quantized() if isinstance(layer.quantizer, LearnedScales) else None
        else:
            found = exactly(layer.weight, quantizer.mode, quantizer.group_size)
        if found:
            # In new memory: the old may be that of the caller's state dict.
            latent = quantizer.latent_weight(found, layer.weight.dtype)
            layer.weight.data = torch.empty_like(layer.weight).copy_(latent)


@contextmanager
def opened(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Show the weights of torch's own attention as layers, and so those of its encoder layer.

    Afterwards an attention is as it was, unless one of those layers is low-bit or in the set.
    """
    attentions = list(_openable(model))
    for attention in attentions:
        OpenAttention.open(attention)
    used: set[nn.Module] = set()
    try:
        yield used
    finally:
        needed = {
            part
            for unit in model.modules()
            if isinstance(unit, _FAST_PATHS)
            and any(isinstance(part, LowBit) or part in used for part in unit.modules())
            for part in unit.modules()
        }
        for attention in set(attentions) - needed:
            OpenAttention.close(attention)  # type: ignore[arg-type]
        for encoder in model.modules():
            if isinstance(encoder, nn.TransformerEncoder) and needed & {*encoder.modules()}:
                encoder.use_nested_tensor = False


def _openable(model: nn.Module) -> Iterator[nn.MultiheadAttention]:
    for name, module in model.named_modules():
        if type(module) is nn.MultiheadAttention and "forward" not in vars(module):
            parent, _, own = name.rpartition(".")
            kind: type = type(model.get_submodule(parent))
            if _read_directly(kind, True).isdisjoint((own, "out_proj")):
                yield module


def in_torch_s_blocks(model: nn.Module) -> set[nn.Module]:
    """Return the parts of torch's attention and encoder layers."""
    units = (unit for unit in model.modules() if isinstance(unit, _FAST_PATHS))
    return {part for unit in units for part in unit.modules()}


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
            owner = model.get_submodule(parent)
            kind: type = type(owner)
            is_open = isinstance(getattr(owner, "self_attn", owner), OpenAttention)
            if any(uses[id(weight)] > 1 for weight in (layer.weight, *layer.parameters())):
                found[name] = "shared weights"
            elif own in _read_directly(kind, is_open):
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
def _read_directly(kind: type, is_open: bool) -> frozenset[str]:
    """Return each `child` for which `forward`, or a method that it calls, uses `child.weight`.

    Such code would bypass the quantizer in training, and find no weight in the packed model.
    With `is_open` attention, torch's own reading code never runs.
    """
    children = set()
    seen = set()
    pending = ["forward"]
    while pending:
        seen.add(method := pending.pop())
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
            if inspect.isfunction(function := vars(base).get(method)):
                steps = dis.get_instructions(inspect.unwrap(function))
                names = [step.argval if step.opcode in dis.hasname else None for step in steps]
                pending += {name for name in names if name and name not in seen}
                runs = not (is_open and base in _FAST_PATHS)
                for child, attribute, then in zip(names, names[1:], names[2:], strict=False):
                    if attribute in _WEIGHTS and then not in ("dtype", "device", "shape") and runs:
                        children.add(child)
    return frozenset(filter(None, children))


def _holds(path: str, pattern: str) -> bool:
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")
