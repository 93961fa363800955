"""A recorded call of a model, which can be made again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Call:
    """The tensors may lie on any device. The first of them has a row for each example."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Any) -> Self:
        """Return the call with these keywords, these arguments, or this one argument."""
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,))

    @property
    def rows(self) -> int:
        return len(first_tensor((self.args, self.kwargs)))

    def run(self, model: nn.Module) -> Tensor:
        """Return the first tensor of the model's output."""
        device = next(model.parameters()).device
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(device), (self.args, self.kwargs))
        return first_tensor(model(*args, **kwargs))


def first_tensor(value: Any) -> Tensor:
    if isinstance(value, dict):  # the outputs of diffusers and transformers too
        value = list(value.values())
    return next(leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
