"""The diffusion process that a scheduler of diffusers stands for, if it is one of ours."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers

from discreta.aquarius.diffusion.ddpm import PREDICTIONS, SCHEDULES, USUAL_BETAS, Ddpm
from discreta.errors import DiscretaError

SAMPLERS_OF_DDPM = (
    "DDIM",
    "DDIMParallel",
    "DDPM",
    "DDPMParallel",
    "DEISMultistep",
    "DPMSolverMultistep",
    "DPMSolverSDE",
    "DPMSolverSinglestep",
    "EulerAncestralDiscrete",
    "EulerDiscrete",
    "HeunDiscrete",
    "KDPM2AncestralDiscrete",
    "KDPM2Discrete",
    "LMSDiscrete",
    "PNDM",
    "SASolver",
    "UniPCMultistep",
)
"""These sample one and the same kind of model. Others have betas too, and another process."""

_NEEDS = {
    "num_train_timesteps": Ddpm.length,
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
    "thresholding": False,
    "use_flow_sigmas": False,
    "timestep_type": "discrete",
}
# These pipelines make a scheduler of their own class from the config of the one that they get.
_IMPOSED = {"DDIMPipeline": "DDIMScheduler", "PNDMPipeline": "PNDMScheduler"}


def read_process(name: str, config: Mapping[str, Any], pipeline: str) -> dict[str, Any]:
    """Return the keys of `diffusion` for a scheduler of this class in such a `pipeline`."""
    if name not in [f"{sampler}Scheduler" for sampler in SAMPLERS_OF_DDPM]:
        raise DiscretaError(
            f"its scheduler is a {name}, and convert reproduces only the process of DDPM, which "
            "DDIM, PNDM, Euler, DPM-Solver and their kin sample"
        )
    settings = _in_effect(_IMPOSED.get(pipeline, name), config)
    is_clipped = bool(settings.get("clip_sample"))
    for key, value in (_NEEDS | ({"clip_sample_range": 1} if is_clipped else {})).items():
        if settings.get(key, value) != value:
            raise DiscretaError(f"its scheduler has {key} {str(settings[key])[:40]}")
    schedule = _our_name(settings, "beta_schedule", SCHEDULES)
    ends = settings["beta_start"], settings["beta_end"]
    return {
        "schedule": schedule,
        "prediction": _our_name(settings, "prediction_type", PREDICTIONS),
        "betas": USUAL_BETAS if schedule == "cosine" else ends,
        "clip": is_clipped,
    }


def _in_effect(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that the class takes, with its own defaults. It ignores any others."""
    taken = inspect.signature(getattr(diffusers, name).__init__).parameters
    if "beta_schedule" not in taken:  # diffusers' placeholder for a class that it cannot import
        raise DiscretaError(f"diffusers needs another package for its {name}; install torchsde")
    return {key: config.get(key, parameter.default) for key, parameter in taken.items()}


def _our_name(settings: Mapping[str, Any], key: str, names: Mapping[str, str]) -> str:
    for ours, theirs in names.items():
        if settings[key] == theirs:
            return ours
    raise DiscretaError(f"its scheduler has {key} {settings[key]}")
