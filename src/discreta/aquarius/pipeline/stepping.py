"""The steps of one call: with one of our solvers, or with a scheduler of diffusers.

Either gives the `timesteps` at which the network runs, the latents to `start` from, and `run`.
"""

import copy
import inspect
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import diffusers
import numpy as np
import torch
from diffusers import SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from discreta.aquarius.diffusion.cuda_graphs import CAPTURE_LOCK
from discreta.aquarius.diffusion.ddpm import PREDICTIONS, Ddpm
from discreta.aquarius.diffusion.process import CLEAN, Level, Process
from discreta.aquarius.diffusion.samplers import AfterStep, Denoise, Sampler
from discreta.errors import DiscretaError

Generators = torch.Generator | list[torch.Generator] | None
_IN_USE: WeakKeyDictionary[SchedulerMixin, threading.RLock] = WeakKeyDictionary()


def describing_scheduler(process: Process) -> SchedulerMixin:
    """Return a scheduler whose config states the process, to make other schedulers from."""
    name, config = process.scheduler()
    return getattr(diffusers, name)(num_train_timesteps=process.length, **config)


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
            with CAPTURE_LOCK:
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
        self.timesteps: list[int] = self._own.tolist()
        ours = process.powers().numpy()
        if _is_flow(self.scheduler):
            sigmas = np.array(self.timesteps) / self.scheduler.config.num_train_timesteps
            powers = np.stack([1 - sigmas, sigmas]) ** 2
            is_ours = False
        else:
            alpha_bars = self.scheduler.alphas_cumprod.double().cpu().numpy()
            theirs = np.stack([alpha_bars, 1 - alpha_bars])
            ratios = np.interp(self.timesteps, np.arange(len(alpha_bars)), _log_noise(theirs))
            powers = 1 / (1 + np.exp([2 * ratios, -2 * ratios]))
            is_ours = theirs.shape == ours.shape and np.allclose(theirs[0], ours[0], 1e-3, 0)
        if not is_ours:
            nearest = np.interp(_log_noise(powers), _log_noise(ours), np.arange(process.length))
            self.timesteps = nearest.round().astype(int).tolist()
        self._levels = [Level(*pair) for pair in np.sqrt(powers).T.tolist()]

    def start(self, noise: Tensor, clean: Tensor | None) -> Tensor:
        if _is_flow(self.scheduler):
            alpha, sigma = self._levels[0]
            return noise if clean is None else alpha * clean + sigma * noise
        if clean is None:
            return noise * self.scheduler.init_noise_sigma
        return self.scheduler.add_noise(clean, noise, self._own[:1].repeat(len(noise)))

    def run(
        self, network: Denoise, x: Tensor, after_step: AfterStep, generator: Generators
    ) -> Tensor:
        scheduler = self.scheduler
        options = _step_options(scheduler, generator)
        for step, timestep in enumerate(self._own):
            seen = x if _is_flow(scheduler) else scheduler.scale_model_input(x, timestep)
            output = self._translated(network, seen, step)
            with CAPTURE_LOCK:
                x = scheduler.step(output, timestep, x, **options)[0]
            x = after_step(x, step)
        return x

    def _translated(self, network: Denoise, x: Tensor, step: int) -> Tensor:
        """Return the network's output for the scheduler's `x`, as the scheduler wants it."""
        alpha, sigma = self._levels[step]
        # At one ratio of signal to noise, the images of two processes differ by a factor.
        factor = math.hypot(*self.process.level(round(self.timesteps[step]))) / math.hypot(
            alpha, sigma
        )
        output = network(factor * x, step)
        usual = "flow_prediction" if _is_flow(self.scheduler) else "epsilon"
        wanted = self.scheduler.config.get("prediction_type", usual)
        if isinstance(self.process, Ddpm) and wanted == PREDICTIONS[self.process.prediction]:
            return output
        clean = self.process.to_clean(factor * x, output, Level(factor * alpha, factor * sigma))
        noise = (x - alpha * clean) / sigma
        velocities = {
            "v_prediction": alpha * noise - sigma * clean,
            "flow_prediction": noise - clean,
        }
        return {"epsilon": noise, **velocities}.get(wanted, clean)


@contextmanager
def alone_with(scheduler: SchedulerMixin) -> Iterator[None]:
    """A scheduler keeps the state of one call, so threads that share it take turns."""
    with _IN_USE.setdefault(scheduler, threading.RLock()):
        yield


def check_scheduler(process: Process, scheduler: SchedulerMixin) -> None:
    needs = ["set_timesteps", "step", "config"]
    if not _is_flow(scheduler):
        needs += ["alphas_cumprod", "scale_model_input", "add_noise"]
    is_fit = all(hasattr(scheduler, name) for name in needs)
    if not is_fit or (_is_flow(scheduler) and isinstance(process, Ddpm)):
        kind = "has a schedule of betas" if isinstance(process, Ddpm) else "is a flow"
        raise DiscretaError(
            f"{type(scheduler).__name__} is no scheduler of diffusers for a model like this one, "
            f"which {kind}; try DPMSolverMultistepScheduler, or None for our own"
        )


def _is_flow(scheduler: SchedulerMixin) -> bool:
    config = getattr(scheduler, "config", {})
    return hasattr(scheduler, "scale_noise") or bool(config.get("use_flow_sigmas"))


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


def _log_noise(powers: np.ndarray) -> np.ndarray:
    """Return log(sigma / alpha), in which diffusers interpolates between timesteps."""
    signal, noise = powers.clip(1e-12)
    return np.log(noise / signal) / 2
