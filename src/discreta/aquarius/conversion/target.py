"""What a conversion makes: a model of Aquarius, or the source's pipeline with a packed denoiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.stages import Stages
from discreta.aquarius.diffusion.matching import picture_errors
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.sensitivity import Weigh
from discreta.aquarius.storage.model_file import ModelFile

# Places in the run's folder.
TEACHER = "teacher"
PICTURES = "teacher/pictures"
CALLS = "teacher/calls"
BLOCKS = "teacher/blocks"
ROUNDED = "teacher/rounded.safetensors"

USUAL_TRAINING = {
    "train": {"steps": 1000, "batch_size": 8, "ema_decay": 0.95, "eval_every": 2000},
    "optimizer": {"name": "adamw", "lr": 2e-4, "betas": (0.9, 0.99)},
}


class Drawer(NamedTuple):
    """A loaded pipeline."""

    denoiser: nn.Module
    draw: Callable[[Sequence[str], int, int, float | None], list[Image.Image]]
    """Takes prompts, the first of their seeds, the steps, and any guidance but the pipeline's."""
    file_bytes: int


@dataclass
class Target(ABC):
    stages: Stages
    trains_on_calls: ClassVar[bool]
    further_roles: ClassVar[tuple[str, ...]] = ()
    """Layers with these last names are not low-bit as a rule, but calibration can make them so."""

    @property
    def run(self) -> Path:
        return self.stages.run

    @property
    def dtype(self) -> torch.dtype:
        """The type that the teacher is rounded in."""
        return torch.float32

    @abstractmethod
    def check(self) -> None:
        """Refuse what this kind of result cannot honour, before any long work."""

    @abstractmethod
    def teacher_weights(self) -> tuple[Blueprint, Mapping[str, Tensor]]:
        """Return the blueprint that the config asks for, and the teacher's mapped weights."""

    @abstractmethod
    def open(self, stage: str) -> Drawer:
        """Load the "teacher", the "rounded" model or the "student", with no safety checker."""

    @abstractmethod
    def process(self) -> Process | None:
        """Return the teacher's diffusion process, if it is one that we know."""

    @abstractmethod
    def calibration(self, denoiser: nn.Module) -> Sequence[Call]: ...

    @abstractmethod
    def write_rounded(self, file: ModelFile) -> str | None:
        """Write `ROUNDED`, and return the fingerprint of any images that the student will see."""

    @abstractmethod
    def write_untrained(self, training: Mapping[str, int]) -> None:
        """Write the rounded model to `model/`, with these further keys in its `training`."""

    @abstractmethod
    def train(self, config: Config) -> None:
        """Train or resume the student, and write it to `model/`."""

    @abstractmethod
    def sampling(self) -> tuple[int, float | None]:
        """Return the steps and the guidance with which the stages are compared."""

    def shown_prompts(self) -> list[str]:
        return self.stages.request.prompts

    def weigh(self) -> Weigh | None:
        """Return what turns the errors of an output into those that last in the picture."""
        if (process := self.process()) is None:
            return None
        config = self.stages.config
        settings = config.teacher.steps, config.conversion.magnification

        def weigh(call: Call, errors: Tensor) -> Tensor:
            timesteps = call.args[1] if call.args[1:] else call.kwargs.get("timestep")
            if timesteps is None or errors.ndim != 4:
                return errors
            timesteps = torch.as_tensor(timesteps, device=errors.device).reshape(-1).long()
            timesteps = timesteps.clamp(0, process.length - 1)
            return picture_errors(process, errors.float(), timesteps, *settings).to(errors.dtype)

        return weigh
