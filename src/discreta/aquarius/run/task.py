"""Aquarius as a task for the trainer, and what a workflow may change of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from discreta.aquarius.data.batches import CachedBatches, conditioning
from discreta.aquarius.lowbit.layers import quantized_ahead
from discreta.aquarius.lowbit.packed_file import stored_tensors
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.run.monitors import CodeWatch, enforce_guards, probe
from discreta.aquarius.run.plan import Plan
from discreta.aquarius.run.previews import Previews
from discreta.aquarius.storage.model_file import ModelFile
from discreta.devices import autocast, autocast_dtype
from discreta.training.task import Batch, Row, Task
from discreta.training.world import World

_MOST_UNFUSED_POSITIONS = 1024


@dataclass(eq=False)
class DiffusionTask(Task):
    model: nn.Module
    plan: Plan
    batches: CachedBatches
    validation: CachedBatches
    world: World
    previews: Previews | None
    """The first rank alone has them."""

    def __post_init__(self) -> None:
        self.train = self.plan.config.train
        self.adapter = adapter_of(self.model)
        self.codes = CodeWatch(self.model)
        self.example = self.batches.load(0, self.batches.order.indices(0), slice(0, 1))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._losses(model, batch).mean()

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        settings = self.plan.encoders.settings
        text = conditioning(batch, settings.text)
        return settings.diffusion.process.loss(
            lambda noisy, t: self.adapter.predict(model, noisy, t, text),
            batch["latents"].float(),
            batch["noise"],
            batch["timesteps"],
            settings.diffusion.min_snr,
            settings.diffusion.largest_weight or 1,
            batch.get("region"),
        )

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        dtype = autocast_dtype(self.world.device, self.train.precision)
        # In bf16 on a CPU, the fused attention's backward pass takes ten times its forward.
        is_slow = self.world.device.type == "cpu" and dtype == torch.bfloat16
        is_small = self.example["latents"].shape[2:].numel() <= _MOST_UNFUSED_POSITIONS
        attention = sdpa_kernel(SDPBackend.MATH) if is_slow and is_small else nullcontext()
        with quantized_ahead(self.model, dtype), attention:
            yield

    def inspect(self, history: Sequence[Row]) -> Row:
        text = conditioning(self.example, self.plan.config.text)
        row = probe(self.model.eval(), self.example["latents"].shape[1:], text)
        self.model.train()  # in which the probe's noise would have entered batch statistics
        if self.plan.config.evaluation.guards:
            enforce_guards([*history[-2:], row])
        return row | self.codes.measure()

    def evaluate(self, model: nn.Module, step: int, history: Sequence[Row]) -> Row:
        losses = np.concatenate(self.world.gather(self._validation_losses(model)))
        row = {"val_count": len(losses), "val_loss": float(losses.mean())}
        previews = self.previews
        return self.world.on_first(lambda: previews(model, step, row, history) if previews else row)

    def _validation_losses(self, model: nn.Module) -> np.ndarray:
        """Return the losses of this rank's images, each with noise that is its own for good."""
        validation, world, losses = self.validation, self.world, [np.empty(0)]
        buckets = validation.data.buckets.values()
        for members, whole in zip(buckets, validation.batch_sizes, strict=True):
            part = max(1, whole // world.size // self.train.accumulation)
            mine = members[world.share(len(members))]
            for start in range(0, len(mine), part):
                batch = validation.fixed(mine[start : start + part])
                batch = {name: tensor.to(world.device) for name, tensor in batch.items()}
                with autocast(world.device, autocast_dtype(world.device, self.train.precision)):
                    losses.append(self._losses(model, batch).to("cpu", torch.float32).numpy())
        return np.concatenate(losses)

    def export(self, model: nn.Module, folder: Path, step: int) -> None:
        file = replace(self._packed(model), training={**self.plan.training, "step": step})
        self.plan.encoders.write_folder(file, folder)

    def _packed(self, model: nn.Module) -> ModelFile:
        if self.plan.network:  # whatever its class, the file names no code
            return ModelFile.from_weights(self.plan.blueprint, stored_tensors(model), model)
        return ModelFile.from_unet(model)

    def state_dict(self) -> dict[str, Tensor]:
        return self.codes.previous

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.codes.previous = {name: codes.clone() for name, codes in state.items()}


TaskMaker = Callable[..., DiffusionTask]


@dataclass(frozen=True)
class Workflow:
    task_maker: Callable[[Plan, torch.device], TaskMaker] = lambda plan, device: DiffusionTask
    """Checks the plan, and loads what the task needs, before the run's folder is made."""
    keeps_inputs: bool = False
    """Whether the run reads text, and draws at a size, exactly as `model.init_from` does."""
