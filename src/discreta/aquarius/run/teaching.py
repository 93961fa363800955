"""Tasks with a teacher: a student learns its pictures in fewer steps, or its very outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.config import ConversionSection, TeacherSection
from discreta.aquarius.diffusion.distillation import Teacher, student_points
from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.diffusion.matching import picture_errors
from discreta.aquarius.diffusion.samplers import DISTILLED
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.layers import learn_scales
from discreta.aquarius.networks.unet import predict
from discreta.aquarius.run.plan import Plan
from discreta.aquarius.run.task import DiffusionTask
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.packed_model import PackedModel
from discreta.aquarius.storage.stored import StoredModel
from discreta.devices import autocast_dtype
from discreta.errors import DiscretaError
from discreta.training.task import Batch

_TEXT = ("context", "mask")


def task_maker(plan: Plan, device: torch.device) -> Callable[..., DiffusionTask]:
    """Return the kind of task that the config asks for, with its teacher if it has one."""
    config = plan.config
    is_matching = config.teacher.path and config.teacher.goal == "outputs"
    if config.conversion != ConversionSection() and not is_matching:
        raise DiscretaError("the keys under conversion are for `convert`")
    if not config.teacher.path:
        if config.teacher != TeacherSection():
            raise DiscretaError("the keys under teacher need teacher.path; see `distill`")
        return DiffusionTask
    teacher = _load_teacher(plan, StoredModel.open(config.teacher.path), device)
    if is_matching:
        return partial(MatchingTask, teacher=teacher, blueprint=plan.blueprint)
    return partial(DistillationTask, teacher=teacher)


def _load_teacher(plan: Plan, stored: StoredModel, device: torch.device) -> Teacher:
    """It must see the student's text and latents."""
    config = plan.config
    settings, sampling, own = config.teacher, config.sampling, stored.encoders.settings
    if settings.goal == "steps":
        if config.model.init_from != settings.path:
            raise DiscretaError(
                "a student starts from its teacher: set model.init_from to teacher.path"
            )
        if sampling.solver != DISTILLED or sampling.guidance_scale != 1:
            raise DiscretaError(f"a student needs sampling.solver={DISTILLED}, and no guidance")
        if own.sampling.solver == DISTILLED:
            raise DiscretaError(f"{settings.path} is a student itself; distil its teacher")
    elif config.diffusion.process != own.diffusion.process:
        raise DiscretaError(f"the diffusion must be the teacher's: {own.diffusion.process}")
    ours, theirs = plan.encoders.described(), stored.encoders.described()
    for section in ("text", "latents"):
        for key, value in theirs[section].items():
            if key not in ("encoder", "vae", "tokens") and ours[section][key] != value:
                raise DiscretaError(f"{section}.{key} must be the teacher's, which is {value}")
    scale = settings.guidance_scale or max(1, own.sampling.guidance_scale)
    if stored.file.mode == "float":
        backend, dtype = "dense", autocast_dtype(device, config.train.precision)
    else:
        backend, dtype = config.evaluation.backend, None
    unet = PackedModel.build(stored.packed(), backend, device, dtype)
    guidance = Guidance(scale, own.sampling.guidance_interval)
    return Teacher(unet, own.diffusion.process, guidance, settings.steps)


@dataclass(eq=False)
class MatchingTask(DiffusionTask):
    """The student learns its codes and their scales."""

    teacher: Teacher
    blueprint: Blueprint

    def __post_init__(self) -> None:
        learn_scales(self.model)
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
        super().__post_init__()

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        process, timesteps = self.teacher.process, batch["timesteps"]
        noisy, _ = process.noised(batch["latents"].float(), batch["noise"], timesteps)
        mask = batch["mask"] if self.encoders.settings.text.mask else None
        noisy = noisy.contiguous(memory_format=torch.channels_last)
        inputs = noisy, timesteps, batch["context"].float(), mask
        found = predict(model, *inputs).float()
        with torch.autocast(noisy.device.type, enabled=False):
            errors = found - predict(self.teacher.unet, *inputs).float()
            errors = picture_errors(process, errors, timesteps, self.teacher.steps)
        return errors.square().mean((1, 2, 3))

    def _packed(self, model: nn.Module) -> ModelFile:
        return ModelFile.from_weights(self.blueprint, model.state_dict())


@dataclass(eq=False)
class DistillationTask(DiffusionTask):
    teacher: Teacher

    def __post_init__(self) -> None:
        super().__post_init__()
        empty = self.batches.data.embeddings[np.array([0])]
        self._empty = {
            name: torch.tensor(empty[name].copy(), device=self.world.device) for name in _TEXT
        }

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        settings = self.encoders.settings
        process, steps = settings.diffusion.process, settings.sampling.steps
        timesteps = process.timesteps(steps, trailing=True)
        levels = [*map(process.level, timesteps)]
        missing = batch["mask"].shape[1] - self._empty["mask"].shape[1]
        empty_context = F.pad(self._empty["context"], (0, 0, 0, missing))
        empty_mask = F.pad(self._empty["mask"], (0, missing))
        wanted, shown = batch["context"].float(), batch["mask"]
        context = torch.stack([wanted, empty_context.float().expand_as(wanted)])
        mask = torch.stack([shown, empty_mask.expand_as(shown)])
        masks = mask if settings.text.mask else None

        def call(network: Any, x: Tensor, at: Sequence[int]) -> Tensor:
            """Return the output for len(`at`) batches of the prompts, each at its timestep."""
            when = torch.tensor(at, device=x.device).repeat_interleave(len(x) // len(at))
            text = context[0].repeat(len(at), 1, 1)
            shown = None if masks is None else masks[0].repeat(len(at), 1)
            return predict(network, x, when, text, shown).float()

        walker: Any = self.model if model.training else model  # without DDP's wrapper

        def denoise(x: Tensor, step: int) -> Tensor:
            return process.to_clean(x, call(walker, x, [timesteps[step]]), levels[step])

        with torch.no_grad():
            points = student_points(denoise, batch["noise"], levels)
            with torch.autocast(context.device.type, enabled=False):
                goals = torch.stack(self.teacher.goals(points, context, masks))
        torch.clear_autocast_cache()  # it holds casts of the weights that have no gradient
        outputs = call(model, torch.cat(points), timesteps).chunk(steps)
        found = torch.stack([*map(process.to_clean, points, outputs, levels)])
        if walker.config.get("bounded"):
            goals = goals.clamp(-1, 1)
        return (found - goals).square().mean((0, 2, 3, 4))
