"""The steps of one call: with one of our solvers, or with a scheduler of diffusers.

Either gives the `timesteps` at which the network runs, the latents to `start` from, and `run`.
"""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from diffusers import DDIMScheduler, SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from discreta.aquarius.diffusion.ddpm import PREDICTIONS, SCHEDULES, Ddpm
from discreta.aquarius.diffusion.process import CLEAN, Level, Process
from discreta.aquarius.diffusion.samplers import AfterStep, Denoise, Sampler
from discreta.errors import DiscretaError

Generators = torch.Generator | list[torch.Generator] | None
_IN_USE: WeakKeyDictionary[SchedulerMixin, threading.RLock] = WeakKeyDictionary()


def describing_scheduler(process: Ddpm) -> SchedulerMixin:
    """Return a scheduler whose config states the process, to make other schedulers from."""
    return DDIMScheduler(
        num_train_timesteps=process.length,
        beta_start=process.betas[0],
        beta_end=process.betas[1],
        beta_schedule=SCHEDULES[process.schedule],
        prediction_type=PREDICTIONS[process.prediction],
        clip_sample=process.clip,
        timestep_spacing="trailing",
    )


class SolverSteps:
    """`skipped` steps are left out at the noisy end, to start from an image."""

    def __init__(self, process: Process, sampler: Sampler, steps: int, skipped: int = 0) -> None:
        self.process = process
        self.sampler = sampler
        self.timesteps = process.timesteps(steps, sampler.trailing)[skipped:]
        self.levels = [*map(process.level, self.timesteps), CLEAN]

    def start(self, noise: Tensor, clean: Tensor | None) -> Tensor:
        alpha, sigma = self.levels[0]
        return noise if clean is None else alpha * clean + sigma * noise

    def run(
        self, network: Denoise, x: Tensor, after_step: AfterStep, generator: Generators
    ) -> Tensor:
        def denoise(x: Tensor, step: int) -> Tensor:
            return self.process.to_clean(x, network(x, step), self.levels[step])

        def draw() -> Tensor:
            return randn_tensor(x.shape, generator, x.device, torch.float32)

        return self.sampler.run(denoise, x, self.levels, after_step, draw)


class SchedulerSteps:
    """The scheduler's schedule and prediction type need not be the model's: both are translated."""

    def __init__(
        self,
        process: Process,
        scheduler: SchedulerMixin,
        steps: int,
        skipped: int,
        device: torch.device,
    ) -> None:
        process.timesteps(steps)  # or refuse
        self.process = process
        self.scheduler = _working(_clipping_as(process, scheduler), steps)
        self.scheduler.set_timesteps(steps, device=device)
        first = skipped * self.scheduler.order
        self._own = self.scheduler.timesteps[first:]
        # Otherwise it looks its place up by the timestep, which Karras sigmas can repeat.
        if hasattr(self.scheduler, "set_begin_index"):
            self.scheduler.set_begin_index(first)
        theirs = self.scheduler.alphas_cumprod.double().cpu().numpy()
        ours = process.powers()[0].numpy()
        self.timesteps: list[int] = self._own.tolist()
        ratios = np.interp(self.timesteps, np.arange(len(theirs)), _log_noise(theirs))
        if theirs.shape != ours.shape or not np.allclose(theirs, ours, rtol=1e-3, atol=0):
            nearest = np.interp(ratios, _log_noise(ours), np.arange(len(ours)))
            self.timesteps = nearest.round().astype(int).tolist()
        alpha_bars = 1 / (1 + np.exp(2 * ratios))
        self._levels = [Level(float(a**0.5), float((1 - a) ** 0.5)) for a in alpha_bars]

    def start(self, noise: Tensor, clean: Tensor | None) -> Tensor:
        if clean is None:
            return noise * self.scheduler.init_noise_sigma
        return self.scheduler.add_noise(clean, noise, self._own[:1].repeat(len(noise)))

    def run(
        self, network: Denoise, x: Tensor, after_step: AfterStep, generator: Generators
    ) -> Tensor:
        scheduler = self.scheduler
        options = _step_options(self.scheduler, generator)
        for step, timestep in enumerate(self._own):
            seen = scheduler.scale_model_input(x, timestep)
            output = self._translated(seen, network(seen, step), self._levels[step])
            x = after_step(scheduler.step(output, timestep, x, **options)[0], step)
        return x

    def _translated(self, x: Tensor, output: Tensor, level: Level) -> Tensor:
        wanted = self.scheduler.config.get("prediction_type", "epsilon")
        if wanted == PREDICTIONS[self.process.prediction]:
            return output
        clean = self.process.to_clean(x, output, level)
        noise = (x - level.alpha * clean) / level.sigma
        velocity = level.alpha * noise - level.sigma * clean
        return {"epsilon": noise, "v_prediction": velocity}.get(wanted, clean)


@contextmanager
def alone_with(scheduler: SchedulerMixin) -> Iterator[None]:
    """A scheduler keeps the state of one call, so threads that share it take turns."""
    with _IN_USE.setdefault(scheduler, threading.RLock()):
        yield


def check_scheduler(scheduler: SchedulerMixin) -> None:
    needs = ("alphas_cumprod", "set_timesteps", "scale_model_input", "step", "add_noise", "config")
    is_fit = all(hasattr(scheduler, name) for name in needs)
    if not is_fit or scheduler.config.get("use_flow_sigmas"):
        raise DiscretaError(
            f"{type(scheduler).__name__} is no scheduler of diffusers for a model like this one, "
            "which has a schedule of betas; try DPMSolverMultistepScheduler, or None for our own"
        )


def _clipping_as(process: Process, scheduler: SchedulerMixin) -> SchedulerMixin:
    """Return the scheduler, or its twin if it clips only because that is its class's default."""
    is_default = "clip_sample" in scheduler.config.get("_use_default_values", ())
    if is_default and scheduler.config.clip_sample and not process.clip:
        return type(scheduler).from_config(scheduler.config, clip_sample=False)
    return scheduler


def _working(scheduler: SchedulerMixin, steps: int) -> SchedulerMixin:
    """Return the scheduler, or if it cannot take x0, as several cannot, its twin that takes v."""
    if scheduler.config.get("prediction_type") != "sample":
        return scheduler
    trial = type(scheduler).from_config(copy.copy(scheduler.config))
    x = torch.zeros(1, 1, 2, 2)
    try:
        trial.set_timesteps(steps)
        trial.scale_model_input(x, trial.timesteps[0])
        # PNDM has two kinds of step, and the first takes any prediction.
        for timestep in trial.timesteps[:2]:
            trial.step(x, timestep, x, **_step_options(trial, torch.Generator()))
    except (ValueError, NotImplementedError) as error:
        if "prediction_type" not in str(error):
            raise
        return type(scheduler).from_config(scheduler.config, prediction_type="v_prediction")
    return scheduler


def _step_options(scheduler: SchedulerMixin, generator: Generators) -> dict[str, Any]:
    is_random = "generator" in inspect.signature(scheduler.step).parameters
    return {"return_dict": False, **({"generator": generator} if is_random else {})}


def _log_noise(alpha_bars: np.ndarray) -> np.ndarray:
    """Return log(sigma / alpha), in which diffusers interpolates between timesteps."""
    bounded = alpha_bars.clip(1e-12, 1 - 1e-12)
    return np.log((1 - bounded) / bounded) / 2
