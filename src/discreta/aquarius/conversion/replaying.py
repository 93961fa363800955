"""Training a student to give the outputs that were recorded of its teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.recording import Recorded
from discreta.aquarius.lowbit.calls import first_tensor
from discreta.aquarius.lowbit.layers import learn_scales
from discreta.aquarius.lowbit.sensitivity import Weigh
from discreta.aquarius.storage.model_file import ModelFile
from discreta.data.order import ShuffledOrder
from discreta.devices import autocast, autocast_dtype
from discreta.randomness import Stream, seed_globals
from discreta.training.placement import needs_weights
from discreta.training.task import Batch, Row, Task
from discreta.training.world import World, allow_unused_parameters


@dataclass(frozen=True)
class CallNumbers:
    """A call cannot be cut or joined, for nothing says which of its axes count pictures.

    So a step's batch is some calls, and each is a part of its own.
    """

    order: ShuffledOrder
    reads_files = False

    def load(self, step: int, indices: np.ndarray, part: slice) -> Batch:
        (index,) = indices[part]
        return {"call": torch.tensor(index)}


@dataclass(eq=False)
class ReplayTask(Task):
    """The student starts as `rounded`, and learns its codes, its scales and all the rest."""

    rounded: ModelFile
    calls: Recorded
    held_out: Recorded
    calls_a_step: int
    weigh: Weigh | None
    write: Callable[[ModelFile, Path], None]
    config: Config
    world: World

    def __post_init__(self) -> None:
        self.model = self.rounded.blueprint.build(with_weights=False)
        if needs_weights(self.world, self.config.train.shard):
            self.model.load_state_dict(self.rounded.latent_weights(), assign=True)
        seed_globals(self.config.seed, Stream.WEIGHTS)
        learn_scales(self.model)
        allow_unused_parameters(self.model)
        if self.config.model.gradient_checkpointing:
            self.model.enable_gradient_checkpointing()  # type: ignore[operator]
        order = ShuffledOrder(len(self.calls), self.calls_a_step, self.config.seed)
        self.batches = CallNumbers(order)

    def before_step(self, step: int) -> None:
        self.model.eval()  # the teacher dropped no activation, and no class label

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._error(model, self.calls, int(batch["call"]))

    def _error(self, model: nn.Module, calls: Recorded, index: int) -> Tensor:
        call, wanted = calls.with_output(index, self.world.device)
        errors = first_tensor(model(*call.args, **call.kwargs)).float() - wanted
        with torch.autocast(errors.device.type, enabled=False):
            return (self.weigh(call, errors) if self.weigh else errors).square().mean()

    def evaluate(self, model: nn.Module, step: int, history: Sequence[Row]) -> Row:
        world = self.world
        with autocast(world.device, autocast_dtype(world.device, self.config.train.precision)):
            mine = world.share(len(self.held_out))
            total = sum(float(self._error(model, self.held_out, index)) for index in mine)
        return {"val_loss": sum(world.gather(total)) / len(self.held_out)}

    def export(self, model: nn.Module, folder: Path, step: int) -> None:
        file = ModelFile.from_weights(self.rounded.blueprint, model.state_dict())
        self.write(replace(file, training={**self.rounded.training, "step": step}), folder)
