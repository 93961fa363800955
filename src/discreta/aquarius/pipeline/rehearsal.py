"""Trying a scheduler of diffusers on a Gaussian, whose exact denoiser is known, before the model.

Many schedulers have the right methods and another purpose, such as inverting or inpainting. Others
diverge on some noise schedules. A few milliseconds tell them apart, with no list of their names.
"""

import copy
import math
from contextlib import suppress

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.pipeline.stepping import SchedulerSteps
from discreta.console import warn
from discreta.errors import DiscretaError, first_line

_MEAN = 0.5
_DEVIATION = 0.3
_SHAPE = (1, 1, 32, 32)
_AMPLE_STEPS = 50
# The bounds on a sound result's deviation. Any sampler loses some variance in a finite time.
_NARROWEST = _DEVIATION / 3
_WIDEST = _DEVIATION * 1.5
_ADVICE = "try DPMSolverMultistepScheduler with its defaults, or None for our own solvers"


def rehearse(process: Process, scheduler: SchedulerMixin, steps: int, skipped: int) -> None:
    """Raise unless the scheduler can take these steps, and leads to the right distribution."""
    process.timesteps(steps)  # or refuse
    name = type(scheduler).__name__
    try:
        drawn = _draw(process, scheduler, steps, skipped)
    except Exception as error:  # a scheduler for another purpose fails in any way
        raise DiscretaError(
            f"{name} cannot take {steps} steps with this model ({first_line(error)}); {_ADVICE}"
        ) from error
    if not drawn.isfinite().all():
        raise DiscretaError(f"{name} overflows in {steps} steps with this model; {_ADVICE}")
    if _is_sound(drawn):
        return
    best = drawn
    if steps < _AMPLE_STEPS:  # the fault may lie with the steps, which are the user's choice
        with suppress(ValueError, IndexError):
            best = _draw(process, scheduler, _AMPLE_STEPS, 0)
    if not _is_sound(best):
        raise DiscretaError(
            f"{name}, with these settings, does not converge on this model's noise schedule: for a "
            f"Gaussian of mean {_MEAN} and deviation {_DEVIATION} it draws {best.mean():.2f} and "
            f"{best.std():.2f}; {_ADVICE}"
        )
    if drawn.std() > _WIDEST:
        warn(f"{name} leaves noise after {steps} steps on this model's schedule; take more steps")


def _is_sound(drawn: Tensor) -> bool:
    is_centred = math.isclose(drawn.mean(), _MEAN, abs_tol=_DEVIATION / 3)
    return is_centred and _NARROWEST < float(drawn.std()) < _WIDEST


def _draw(process: Process, scheduler: SchedulerMixin, steps: int, skipped: int) -> Tensor:
    trial = SchedulerSteps(process, copy.deepcopy(scheduler), steps, skipped, torch.device("cpu"))

    def network(x: Tensor, step: int) -> Tensor:
        alpha, sigma = process.level(round(trial.timesteps[step]))
        gain = alpha * _DEVIATION**2 / ((alpha * _DEVIATION) ** 2 + sigma**2)
        clean = _MEAN + gain * (x - alpha * _MEAN)
        noise = (x - alpha * clean) / sigma
        velocity = process.velocity(clean, noise, alpha, sigma)
        return {"x0": clean, "epsilon": noise, "v": velocity}[process.prediction]

    generator = torch.Generator().manual_seed(0)
    noise, other = torch.randn(2, *_SHAPE, generator=generator, device="cpu")
    first = trial.start(noise, _MEAN + _DEVIATION * other if skipped else None)
    return trial.run(network, first, lambda x, _: x, generator)
