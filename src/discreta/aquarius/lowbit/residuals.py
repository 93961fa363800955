"""Which layers end a residual branch, found by watching the arithmetic of a forward pass.

Such a layer can make up for errors in the stream that it is added to, and not only for its own.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

Place = tuple[str, str]
"""A module's name, and "input" or "output"."""
_UNCHANGED = ("dropout", "to", "contiguous", "float", "type_as")
_RIDGE = 0.1  # of the median gate's square, so that a gate near zero asks for no huge outputs


@dataclass(frozen=True)
class Join:
    """The model computes `stream + gate * output` from a layer's output."""

    stream: Place
    gate: Tensor

    def change_for(self, error: Tensor) -> Tensor:
        """Return the change of the layer's output that adds `error` to the sum."""
        gate = self.gate.to(error.device)
        power = gate.square()
        return error * (gate / (power + _RIDGE * power.median() + 1e-20))


@contextmanager
def watching(model: nn.Module, see: Callable[[Place, Tensor], None]) -> Iterator[None]:
    """Show `see` the first argument and the output of each module, where they are tensors."""

    def before(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            see((name, "input"), args[0])

    def after(name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor):
            see((name, "output"), output)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(before, name)))
            stack.enter_context(module.register_forward_hook(partial(after, name)))
        yield


@contextmanager
def finding_joins(model: nn.Module, layers: Collection[str]) -> Iterator[dict[str, Join]]:
    """Yield the joins of `layers`, which one call of the model fills in."""
    tracer = _Tracer(layers)
    with watching(model, tracer.see), tracer:
        yield tracer.joins


class _Tracer(TorchFunctionMode):
    def __init__(self, layers: Collection[str]) -> None:
        super().__init__()
        self.layers = layers
        self.joins: dict[str, Join] = {}
        self.places = WeakTensorKeyDictionary()
        self.branches = WeakTensorKeyDictionary()  # a tensor is this layer's output times this gate

    def see(self, place: Place, tensor: Tensor) -> None:
        self.places.setdefault(tensor, place)
        if place[0] in self.layers and place[1] == "output":
            self.branches[tensor] = place[0], torch.tensor(1.0, device="cpu")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = getattr(func, "__name__", "").strip("_")
        if operation in _UNCHANGED and args[0] in self.branches:
            self.branches[result] = self.branches[args[0]]
        elif operation in ("add", "mul", "div") and len(args) == 2 and not kwargs:
            for branch, other in [args] if operation == "div" else [args, args[::-1]]:
                if isinstance(branch, Tensor) and branch in self.branches:
                    self._follow(operation, branch, torch.as_tensor(other), result)
        return result

    def _follow(self, operation: str, branch: Tensor, other: Tensor, result: Tensor) -> None:
        name, gate = self.branches.pop(branch) if result is branch else self.branches[branch]
        if result.shape != branch.shape:
            return
        if operation == "add":
            if other.shape == branch.shape and other in self.places:
                self.joins.setdefault(name, Join(self.places[other], gate))
        elif other.numel() < branch.numel():
            factor = other.detach().float().cpu()
            self.branches[result] = name, gate * factor if operation == "mul" else gate / factor
