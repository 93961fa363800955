"""Where a model's weights are while it trains."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor, nn

from discreta.training.supplied import independent_copy
from discreta.training.world import World


class Placement(Protocol):
    """It is made from a model, which it moves in place, and gives the first rank's weights."""

    parallel: nn.Module
    """The model as the passes call it, so that its gradients are averaged over the ranks."""

    def one_pass(self, is_last: bool) -> AbstractContextManager[object]:
        """Return the context of a forward and a backward pass, one of those of a step."""

    def twin(self) -> nn.Module:
        """Return a copy that is placed alike, to hold other values of the weights."""

    def usable(self, twin: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
        """Return a model with these whole weights, which a rank may use alone. It may be `twin`."""


def place(model: nn.Module, world: World, shard: bool) -> Placement:
    if not shard or world.control is None:  # outside torchrun, the only shard is the whole
        return Replicated(model, world)
    from discreta.training.sharded import Sharded  # FSDP takes a second to import

    return Sharded(model, world)


def needs_weights(world: World, shard: bool) -> bool:
    """Whether this rank's model needs values. If not, its weights may be on the meta device."""
    return not (shard and world.rank)


class Replicated:
    """Each rank holds the whole model."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model = model.to(world.device)
        self.parallel: Any = world.parallel(model)

    def one_pass(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last or self.parallel is self.model else self.parallel.no_sync()

    def twin(self) -> nn.Module:
        return independent_copy("the model", self.model)

    def usable(self, twin: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
        twin.load_state_dict(weights)
        return twin
