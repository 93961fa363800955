"""The frozen model that a student learns from."""

import torch

from discreta.aquarius.diffusion.distillation import Teacher
from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.run.plan import Plan
from discreta.aquarius.storage.packed_classes import PackedModel
from discreta.aquarius.storage.stored import StoredModel
from discreta.devices import autocast_dtype
from discreta.errors import DiscretaError


def load_teacher(plan: Plan, device: torch.device) -> Teacher:
    """Return the model at `teacher.path`, which must see the student's text and latents."""
    config, settings = plan.config, plan.config.teacher
    stored = StoredModel.open(str(settings.path))
    own = stored.encoders.settings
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
    network = plan.network.module if plan.network else None
    unet = PackedModel.build(stored.packed(), backend, device, dtype, network)
    guidance = Guidance(scale, own.sampling.guidance_interval)
    return Teacher(unet, own.diffusion.process, guidance, settings.steps)
