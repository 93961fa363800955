"""The training of `convert`: a low-bit student learns its teacher's very outputs."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from discreta.aquarius.data.batches import conditioning
from discreta.aquarius.diffusion.distillation import Teacher
from discreta.aquarius.diffusion.matching import picture_errors
from discreta.aquarius.lowbit.layers import learn_scales
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.run.plan import Plan
from discreta.aquarius.run.task import DiffusionTask, TaskMaker, Workflow
from discreta.aquarius.run.teacher import load_teacher
from discreta.aquarius.storage.model_file import ModelFile
from discreta.errors import DiscretaError
from discreta.training.task import Batch


def _task_maker(plan: Plan, device: torch.device) -> TaskMaker:
    if plan.network or plan.blueprint.quantizer:
        raise DiscretaError(
            "teacher.goal=outputs learns its own scales in a network of ours, so it takes no "
            "network or quantizer"
        )
    teacher = load_teacher(plan, device)
    if plan.config.diffusion.process != teacher.process:
        raise DiscretaError(f"the diffusion must be the teacher's: {teacher.process}")
    return partial(MatchingTask, teacher=teacher)


MATCHING = Workflow(_task_maker, keeps_inputs=True)


@dataclass(eq=False)
class MatchingTask(DiffusionTask):
    """The student learns its codes and their scales."""

    teacher: Teacher

    def __post_init__(self) -> None:
        learn_scales(self.model)
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
        super().__post_init__()

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        process, timesteps = self.teacher.process, batch["timesteps"]
        noisy, _ = process.noised(batch["latents"].float(), batch["noise"], timesteps)
        noisy = noisy.contiguous(memory_format=torch.channels_last)
        inputs = noisy, timesteps, conditioning(batch, self.plan.config.text)
        found = self.adapter.predict(model, *inputs).float()
        with torch.autocast(noisy.device.type, enabled=False):
            errors = (
                found - adapter_of(self.teacher.unet).predict(self.teacher.unet, *inputs).float()
            )
            magnification = self.plan.config.conversion.magnification
            errors = picture_errors(process, errors, timesteps, self.teacher.steps, magnification)
        return errors.square().mean((1, 2, 3))

    def _packed(self, model: nn.Module) -> ModelFile:
        return ModelFile.from_weights(self.plan.blueprint, model.state_dict())
