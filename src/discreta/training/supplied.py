"""A module that a user supplies: a run's own copy of it, with weights that follow from the seed."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CellType, FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn

from discreta.console import note, warn
from discreta.errors import DiscretaError, first_few, first_line
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.tensor_file import checksum
from discreta.training.checkpoints import Checkpoints
from discreta.training.contents import LAYERS, identity_of
from discreta.training.run_folder import RECORD, read_record
from discreta.training.world import allow_unused_parameters

ModuleSource = nn.Module | Callable[[], nn.Module]
"""A module, or a class or function that builds one."""

_RESETS = ("reset_parameters", "_reset_parameters")
_LEAST_DRAWN = 1024  # values, with which a layer's own are compared
_MOST_COMPARED = 50_000
_FALSE_ALARMS = 1e-7


@dataclass(frozen=True)
class Supplied:
    name: str
    """The argument that it came in."""
    module: nn.Module
    """The run's own. The user's is never changed."""
    identity: dict[str, str]
    """What a resume may not change."""
    weights: str
    """A digest of the weights that it starts with."""

    @classmethod
    @borrowed_generators()
    def of(cls, name: str, source: ModuleSource, seed: int) -> Self:
        seed_globals(seed, Stream.WEIGHTS)
        given = _built(name, source)
        module = independent_copy(name, given)
        identity = identity_of(given, is_network=True)
        allow_unused_parameters(module)  # it may branch on its data
        if given is source and (kept := _redraw(given, module, seed)):
            note(
                f"{name}: these weights were loaded or set, so they are kept and the seed does not "
                f"draw them: {first_few(kept, 3)}"
            )
        tensors = {k: t for k, t in module.state_dict().items() if not nn.parameter.is_lazy(t)}
        return cls(name, module, identity, checksum(tensors)[:16])

    def started_from(self, run: Path) -> dict[str, str]:
        """Return what the run's record is to hold of the first weights; warn if these are others.

        That is no refusal, because weights that the user draws at random differ at every start.
        """
        key = f"first weights of {self.name}"
        is_resume = (run / RECORD).exists() and Checkpoints(run).steps()
        record = read_record(run) if is_resume else {}
        first = record.get(key, self.weights)
        if first != self.weights and record["identity"].get(self.name) == self.identity:
            warn(
                f"{run} began from other weights than {self.name} has now, and goes on from its "
                "checkpoint. To start from these, choose another output_dir"
            )
        return {key: first}


@borrowed_generators()
def module_to_load(name: str, source: ModuleSource, trained: Mapping[str, str]) -> nn.Module:
    """Return a copy of the user's module, for the weights of one whose identity was `trained`."""
    given = _built(name, source)
    found = identity_of(given, is_network=True)
    changed = [key for key, value in found.items() if trained.get(key, value) != value]
    if LAYERS in changed:
        raise DiscretaError(f"{name} has other layers than the one that was trained")
    if changed:  # an edit need not change the outputs, and the weights must stay within reach
        warn(f"{name} has other code or settings than the one that was trained")
    return independent_copy(name, given)


def _built(name: str, source: ModuleSource) -> nn.Module:
    module = source() if callable(source) and not isinstance(source, nn.Module) else source
    if not isinstance(module, nn.Module):
        raise DiscretaError(
            f"{name} must be a torch module, or a class or function that builds one, "
            f"and is or gives a {type(module).__name__}"
        )
    return module


def independent_copy(
    name: str, module: nn.Module, instead: Mapping[Any, Tensor] | None = None
) -> nn.Module:
    """Return a deep copy in which a closure over `self` or a layer refers to the copy's.

    `instead` maps tensors that are not to be copied to those that take their places.
    """
    memo: dict[int, Any] = {id(old): new for old, new in (instead or {}).items()}
    cells: list[tuple[CellType, CellType]] = []
    for layer in module.modules():
        hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
        for value in (*vars(layer).values(), *hooks):
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses a kept result
                memo[id(value)] = value.detach().clone()
            elif isinstance(value, FunctionType) and value.__closure__:
                closure = tuple(CellType() for _ in value.__closure__)
                cells += zip(value.__closure__, closure, strict=True)
                twin = FunctionType(value.__code__, value.__globals__, None, None, closure)
                twin.__defaults__ = value.__defaults__
                twin.__kwdefaults__ = value.__kwdefaults__
                memo[id(value)] = twin
    try:
        copied = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise DiscretaError(
            f"{name} cannot be copied, which training needs: {first_line(error)}"
        ) from error
    for theirs, ours in cells:
        with suppress(ValueError):  # a variable that has no value yet
            ours.cell_contents = memo.get(id(theirs.cell_contents), theirs.cell_contents)
    return copied


@torch.no_grad()
def _redraw(given: nn.Module, own: nn.Module, seed: int) -> list[str]:
    """Draw anew, in `own`, the weights that are still as their layer's constructor drew them.

    Return the names of the others.
    """
    kept = []
    for place, (prefix, layer) in enumerate(given.named_modules()):
        seed_globals(seed, Stream.WEIGHTS, place)
        drawn = _drawn_anew(layer)
        for name, weight in own.get_submodule(prefix).named_parameters(recurse=False):
            if name in drawn:
                weight.copy_(drawn[name])
            elif not nn.parameter.is_lazy(weight) and not _is_constant(weight):
                kept.append(f"{prefix}.{name}".lstrip("."))
    return kept


def _drawn_anew(layer: nn.Module) -> dict[str, Tensor]:
    """Return new values for those of the layer's own weights that nobody has touched.

    torch counts the writes to a tensor, and loading, training or initialising adds to the count.
    Writes through `.data` are not counted, so the values must also look like a fresh draw.
    """
    weights = dict(layer.named_parameters(recurse=False))
    method = next((name for name in _RESETS if hasattr(layer, name)), "")
    if not (weights and method) or any(map(nn.parameter.is_lazy, weights.values())):
        return {}
    trial = independent_copy("a layer", layer).cpu()
    tried = {name: trial.get_parameter(name) for name in weights}
    before = {name: weight._version for name, weight in tried.items()}
    repeats = math.ceil(_LEAST_DRAWN / max(1, *(weight.numel() for weight in weights.values())))
    draws: dict[str, list[Tensor]] = {name: [] for name in weights}
    for _ in range(repeats):
        getattr(trial, method)()
        for name, weight in tried.items():
            draws[name].append(weight.detach().clone())
    untouched = [
        name
        for name, weight in weights.items()
        if weight._version * repeats == tried[name]._version - before[name] > 0
        and weight.requires_grad
        and weight.untyped_storage().resizable()  # one that came straight from a file is not
    ]
    if all(_could_be_drawn(weights[name], torch.stack(draws[name])) for name in untouched):
        return {name: draws[name][0] for name in untouched}
    return {}


def _could_be_drawn(weight: Tensor, drawn: Tensor) -> bool:
    ours, theirs = (t.detach().flatten()[:_MOST_COMPARED].float().cpu() for t in (weight, drawn))
    if _is_constant(theirs):
        return bool((ours == theirs[:1]).all())
    if len(ours) > 1 and _is_constant(ours):
        return False
    if len(theirs) >= _LEAST_DRAWN:
        # Training soon carries a weight past the edge of a uniform draw. A tail leaves more room.
        largest = theirs.abs().topk(32).values
        if ours.abs().max() > largest[0] + 5 * (largest[0] - largest[-1]):
            return False
    # The Kolmogorov-Smirnov distance, against the bound of Dvoretzky, Kiefer and Wolfowitz.
    ours = ours.sort().values
    below = torch.searchsorted(theirs.sort().values, ours) / len(theirs)
    distance = (below - (torch.arange(len(ours)) + 0.5) / len(ours)).abs().max()
    return bool(distance**2 < math.log(2 / _FALSE_ALARMS) / 2 * (1 / len(ours) + 1 / len(theirs)))


def _is_constant(values: Tensor) -> bool:
    return bool((values == values.flatten()[:1]).all())
