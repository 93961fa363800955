"""Many calls of a model at once, which all stop at each layer until it has been changed.

Each call runs twice, as coroutines: through the original layers, and through the changed ones. So
every layer runs twice for each call, however deep the model is and whatever joins its layers. No
copy of the model is needed, because a layer gives the original's outputs before it is changed.
"""

from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.residuals import Place, watching


@dataclass(frozen=True)
class Arrival:
    """One call at a layer."""

    number: int
    inputs: Tensor
    """As the changed layers before it give them."""
    wanted: Tensor
    """The layer's outputs in the original model."""
    streams: tuple[Mapping[Place, Tensor], Mapping[Place, Tensor]]
    """The watched tensors that are still in use: the original's, and the changed model's."""


class _Run(greenlet):
    def __init__(self, call: Call, model: nn.Module) -> None:
        super().__init__(partial(call.run, model))
        self.seen: WeakValueDictionary[Place, Tensor] = WeakValueDictionary()
        self.layer: str | None = None
        self.inputs: Tensor
        """Only while it waits at `layer`."""


def in_lockstep(
    model: nn.Module, layers: Mapping[str, Layer], calls: Sequence[Call], watched: Collection[Place]
) -> Generator[tuple[str, list[Arrival]], None, None]:
    """Yield each layer's name at its first use, for the caller to change the layer in place."""
    ahead = dict(layers)

    def plain(name: str, x: Tensor) -> Tensor:
        return type(layers[name]).forward(layers[name], x)  # type: ignore[arg-type]

    def stop(name: str, input: Tensor) -> Tensor:
        if name not in ahead:
            return plain(name, input)
        run = getcurrent()
        run.layer = name
        run.inputs = input
        try:
            return run.parent.switch()
        finally:
            run.layer = None
            del run.inputs

    def see(place: Place, tensor: Tensor) -> None:
        if place in watched:
            getcurrent().seen[place] = tensor

    pairs = [(_Run(call, model), _Run(call, model)) for call in calls]
    runs = [run for pair in pairs for run in pair]
    try:
        for name, layer in layers.items():
            vars(layer)["forward"] = partial(stop, name)
        with watching(model, see):
            for run in runs:
                run.switch()
            while name := next((run.layer for run in runs if run.layer), ""):
                wanted = {run: plain(name, run.inputs) for run, _ in pairs if run.layer == name}
                arrivals = [
                    Arrival(number, new.inputs, wanted[old], (old.seen, new.seen))
                    for number, (old, new) in enumerate(pairs)
                    if old.layer == new.layer == name and old.inputs.shape == new.inputs.shape
                ]
                yield name, arrivals
                arrivals.clear()
                del ahead[name]
                for run in [run for run in runs if run.layer == name]:
                    run.switch(wanted.pop(run) if run in wanted else plain(name, run.inputs))
    finally:
        for run in filter(None, runs):  # those that have started and not ended
            run.throw()
        for layer in layers.values():
            vars(layer).pop("forward", None)
