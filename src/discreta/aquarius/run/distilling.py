"""Distillation as a run: its config, and its task, which has a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from discreta.aquarius.config import Config
from discreta.aquarius.diffusion.distillation import Teacher, student_points
from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.diffusion.samplers import DISTILLED
from discreta.aquarius.run.task import DiffusionTask
from discreta.aquarius.storage.packed_model import PackedModel
from discreta.aquarius.storage.stored import StoredModel
from discreta.config import as_stored
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing
from discreta.training.task import Batch

MOST_STEPS = 4
_TEXT = ("context", "mask")


def student_config(teacher: PathLike, out: Path, steps: int, overrides: Sequence[str]) -> Config:
    """Return the config of a run that distils `teacher`, on the captions that it trained on."""
    if not 1 <= steps <= MOST_STEPS:
        raise DiscretaError(f"a student takes from 1 to {MOST_STEPS} steps, and --steps is {steps}")
    asked, path = Config.load(None, overrides), existing(teacher).resolve()
    stored = StoredModel.open(path)
    training = stored.file.training
    if not asked.data.path and not training.get("data_fingerprint"):
        raise DiscretaError(f"{teacher}: it does not record its data; add data.path=...")
    earlier = as_stored(Config, training.get("config", {}))
    kept = {key: earlier[key] for key in ("seed", "data", "evaluation") if key in earlier}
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
    return asked.with_defaults(kept).with_defaults(usual).updated(fixed)


def load_teacher(config: Config, device: torch.device) -> Teacher:
    """Return the packed model at `teacher.path`. It must see the student's text and latents."""
    settings, sampling = config.teacher, config.sampling
    if settings.path is None or config.model.init_from != settings.path:
        raise DiscretaError(
            "a student starts from its teacher: set model.init_from to teacher.path"
        )
    if sampling.solver != DISTILLED or sampling.guidance_scale != 1:
        raise DiscretaError(f"a student needs sampling.solver={DISTILLED}, and no guidance")
    stored = StoredModel.open(settings.path)
    own = stored.parts.settings
    if own.sampling.solver == DISTILLED:
        raise DiscretaError(f"{settings.path} is a student itself; distil its teacher")
    for section, name in (("text", "encoder"), ("latents", "vae")):
        for key, value in getattr(own, section).model_dump(exclude={name}).items():
            if getattr(getattr(config, section), key) != value:
                raise DiscretaError(f"{section}.{key} must be the teacher's, which is {value}")
    scale = settings.guidance_scale or max(1, own.sampling.guidance_scale)
    backend = "dense" if stored.file.mode == "float" else config.evaluation.backend
    unet = PackedModel.build(stored.packed(), backend, device, None)
    guidance = Guidance(scale, own.sampling.guidance_interval)
    return Teacher(unet, own.diffusion.process, guidance, settings.steps)


@dataclass(eq=False)
class DistillationTask(DiffusionTask):
    teacher: Teacher

    def __post_init__(self) -> None:
        super().__post_init__()
        empty = self.batches.data.embeddings[np.array([0])]
        self._empty = {name: torch.tensor(empty[name], device=self.world.device) for name in _TEXT}

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        settings = self.parts.settings
        process, steps = settings.diffusion.process, settings.sampling.steps
        timesteps = process.timesteps(steps, trailing=True)
        levels = [*map(process.level, timesteps)]
        context, mask = (
            torch.stack([batch[name], self._empty[name].expand_as(batch[name])]) for name in _TEXT
        )
        masks = mask if settings.text.mask else None

        def call(network: Any, x: Tensor, at: Sequence[int]) -> Tensor:
            """Return the output for len(`at`) batches of the prompts, each at its timestep."""
            when = torch.tensor(at, device=x.device).repeat_interleave(len(x) // len(at))
            text = context[0].float().repeat(len(at), 1, 1)
            shown = None if masks is None else masks[0].repeat(len(at), 1)
            return network(x, when, text, encoder_attention_mask=shown).sample.float()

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
