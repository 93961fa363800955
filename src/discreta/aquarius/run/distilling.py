"""`distill`: a student learns to draw its teacher's pictures in a few steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.config import Config
from discreta.aquarius.data.batches import conditioning
from discreta.aquarius.diffusion.distillation import Teacher, student_points
from discreta.aquarius.diffusion.samplers import DISTILLED
from discreta.aquarius.run.plan import Plan
from discreta.aquarius.run.task import DiffusionTask, TaskMaker, Workflow
from discreta.aquarius.run.teacher import load_teacher
from discreta.aquarius.run.user_code import check_network_of
from discreta.aquarius.storage.stored import StoredModel
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing
from discreta.training.checkpoints import Checkpoints
from discreta.training.task import Batch

MOST_STEPS = 4


def student_config(teacher: PathLike, out: Path, steps: int, overrides: Sequence[str]) -> Config:
    """Return the config of a run that distils `teacher`, on the captions that it trained on."""
    if not 1 <= steps <= MOST_STEPS:
        raise DiscretaError(f"a student takes from 1 to {MOST_STEPS} steps, and --steps is {steps}")
    asked, path = Config.load(None, overrides), existing(teacher).resolve()
    stored = StoredModel.open(path)
    check_network_of(stored, str(teacher), network=None)
    training = stored.encoders.training
    if not asked.data.path and not training.get("data_fingerprint"):
        raise DiscretaError(f"{teacher}: only a run knows where its data is; add data.path=...")
    earlier = Config.upgraded(training.get("config", {}))
    kept: dict[str, Any] = {
        key: earlier[key] for key in ("seed", "data", "evaluation") if key in earlier
    }
    if asked.data.path:
        kept.pop("data", None)
    fixed = {
        "output_dir": str(out),
        "model.init_from": str(path),
        "teacher.path": str(path),
        "sampling.steps": steps,
        "sampling.solver": DISTILLED,
        "sampling.guidance_scale": 1,
        "diffusion.caption_dropout": 0,
    }
    if clash := sorted(fixed.keys() & {word.partition("=")[0].strip() for word in overrides}):
        raise DiscretaError(f"distill sets {clash[0]} itself; for the teacher, see teacher.*")
    usual = {
        "model.mode": "ternary" if stored.file.mode == "float" else stored.file.mode,
        "train": {"steps": 300, "batch_size": 16, "eval_every": 100, "ema_decay": 0.95},
        "optimizer.lr": earlier.get("optimizer", {}).get("lr", 2e-5) / 4,
    }
    if Checkpoints(out).steps():  # it resumes with its own
        usual = {}
    return asked.with_defaults(kept).with_defaults(usual).updated(fixed)


def _task_maker(plan: Plan, device: torch.device) -> TaskMaker:
    config, sampling = plan.config, plan.config.sampling
    if plan.earlier is None or config.model.init_from != config.teacher.path:
        raise DiscretaError(
            "a student starts from its teacher: set model.init_from to teacher.path"
        )
    if sampling.solver != DISTILLED or sampling.guidance_scale != 1:
        raise DiscretaError(f"a student needs sampling.solver={DISTILLED}, and no guidance")
    if plan.earlier.encoders.settings.sampling.solver == DISTILLED:
        raise DiscretaError(f"{config.teacher.path} is a student itself; distil its teacher")
    return partial(DistillationTask, teacher=load_teacher(plan, device))


DISTILLING = Workflow(_task_maker, keeps_inputs=True)


@dataclass(eq=False)
class DistillationTask(DiffusionTask):
    teacher: Teacher

    def __post_init__(self) -> None:
        super().__post_init__()
        self._empty = self.batches.empty_caption(self.world.device)

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        settings = self.plan.encoders.settings
        process, steps = settings.diffusion.process, settings.sampling.steps
        timesteps = process.timesteps(steps, trailing=True)
        levels = [*map(process.level, timesteps)]
        text = conditioning(batch, settings.text)
        noise = batch["noise"]
        empty = conditioning(self._empty, settings.text).repeat(len(noise))

        def call(network: nn.Module, x: Tensor, at: Sequence[int]) -> Tensor:
            """Return the output for len(`at`) batches of the prompts, each at its timestep."""
            when = torch.tensor(at, device=x.device).repeat_interleave(len(x) // len(at))
            return self.adapter.predict(network, x, when, text.repeat(len(at))).float()

        walker = self.model if model.training else model  # without DDP's wrapper

        def denoise(x: Tensor, step: int) -> Tensor:
            return process.to_clean(x, call(walker, x, [timesteps[step]]), levels[step])

        with torch.no_grad():
            points = student_points(denoise, noise, levels)
            with torch.autocast(noise.device.type, enabled=False):
                goals = torch.stack(self.teacher.goals(points, text, empty))
        torch.clear_autocast_cache()  # it holds casts of the weights that have no gradient
        outputs = call(model, torch.cat(points), timesteps).chunk(steps)
        found = torch.stack([*map(process.to_clean, points, outputs, levels)])
        if self.adapter.is_bounded(self.model):
            goals = goals.clamp(-1, 1)
        return (found - goals).square().mean((0, 2, 3, 4))
