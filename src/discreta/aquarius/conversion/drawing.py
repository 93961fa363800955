"""The teacher draws: its pictures are kept as PNG files, and its denoiser's calls are recorded."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.recording import recording
from discreta.aquarius.conversion.room import check_disk
from discreta.aquarius.conversion.target import CALLS, PICTURES, Drawer
from discreta.aquarius.lowbit.calls import first_tensor
from discreta.console import progress
from discreta.files import replacing, write_text
from discreta.training.world import World

USUAL_COUNT = 1024
_FEWEST = 32
_SHARE_OF_BUDGET = 0.08
_SHARE_CALIBRATED = 0.5  # of the examples that the teacher's calls hold
_MOST_CALIBRATED = 1024
_MOST_IN_A_BATCH = 4  # which share their timesteps
# Far from the seeds that users try, so that their pictures are new to the student, and below 2**32,
# because the CPU's generator drops the higher bits.
_FIRST_SEEDS = 2**31, 2**31 + 2**30


@dataclass
class TeacherSampler:
    teacher: Drawer
    prompts: Sequence[str]
    config: Config
    run: Path
    world: World
    trains_on_calls: bool
    """Otherwise the calls only calibrate, and those of the first pictures are enough."""

    def __post_init__(self) -> None:
        order = np.random.default_rng(self.config.seed).permutation(len(self.prompts))
        self.prompts = [self.prompts[index] for index in order]
        self.first_seed = int(np.random.default_rng(self.config.seed).integers(*_FIRST_SEEDS))

    def batch_size(self) -> int:
        """Return how many pictures to draw at once. A trial picture tells how large they are."""
        settings, train = self.config.teacher, self.config.train
        sizes = []
        with self.teacher.denoiser.register_forward_hook(
            lambda _, __, output: sizes.append(first_tensor(output).numel())
        ):
            self.teacher.draw(self.prompts[:1], 0, settings.steps, settings.guidance_scale)
        limits = [
            _MOST_IN_A_BATCH,
            (2**17 if self.world.device.type == "cuda" else 2**15) // max(sizes, default=1),
            (self.config.conversion.samples or _FEWEST) // 2,  # one batch is held out
        ]
        if self.trains_on_calls:  # a call is one part of a step, and has one timestep
            limits.append(train.batch_size // max(2, train.accumulation * self.world.size))
        return max(1, min(limits))

    def count(self, batch_size: int) -> int:
        """Return how many pictures to draw. The first batch tells their time and their size."""
        asked, minutes = self.config.conversion.samples, self.config.train.minutes
        start = time.perf_counter()
        self._draw(range(batch_size), 0)
        longer = statistics.fmean(self._steps()) / self._steps()[0]
        count = asked or USUAL_COUNT
        if minutes and not asked:
            seconds = (time.perf_counter() - start) * longer
            batches = int(_SHARE_OF_BUDGET * 60 * minutes / seconds) * self.world.size
            count = min(count, max(_FEWEST, batches * batch_size))
        size = self._calls(0).stat().st_size * longer / batch_size
        needed = size * min(count, self._most_recorded())
        advice = "lower conversion.samples, or choose another --out"
        check_disk(self.run, needed, f"the calls for {count:,} pictures", advice)
        return count

    def calibration(self, count: int) -> int:
        """Return how many examples the rounding gets. Under a budget, `count` tells what fits."""
        settings = self.config.conversion
        if settings.calibration is not None or settings.samples or not self.config.train.minutes:
            return settings.examples
        drawn = count / self.world.size * statistics.fmean(self._steps())
        return int(np.clip(_SHARE_CALIBRATED * drawn, settings.examples, _MOST_CALIBRATED))

    def fill(self, count: int, batch_size: int) -> None:
        """Draw those of `count` pictures that are missing. The ranks share the work."""
        starts = range(0, count, batch_size)
        for start in progress(starts[self.world.rank :: self.world.size], "the teacher draws"):
            numbers = range(count)[start : start + batch_size]
            calls = [self._calls(start)] if start < self._most_recorded() else []
            if not all(file.exists() for file in [*map(self._picture, numbers), *calls]):
                self._draw(numbers, start // batch_size)
        self.world.wait()

    def _steps(self) -> range:
        """The batches take turns with these, or the student would know a few timesteps alone."""
        steps = self.config.teacher.steps
        return range(steps, min(2 * steps, 1001))

    def _draw(self, numbers: range, turn: int) -> None:
        prompts = [self.prompts[number % len(self.prompts)] for number in numbers]
        steps = self._steps()[turn % len(self._steps())]
        seed, calls = self.first_seed + numbers.start, self._calls(numbers.start)
        records = numbers.start < self._most_recorded()
        with recording(self.teacher.denoiser, calls) if records else nullcontext():
            images = self.teacher.draw(prompts, seed, steps, self.config.teacher.guidance_scale)
        for number, prompt, image in zip(numbers, prompts, images, strict=True):
            if (path := self._picture(number)).exists():
                continue
            if prompt and not path.with_suffix(".txt").exists():
                write_text(path.with_suffix(".txt"), prompt)
            with replacing(path) as scratch:
                image.save(scratch)

    def _picture(self, number: int) -> Path:
        return self.run / PICTURES / f"{number:07d}.png"

    def _calls(self, start: int) -> Path:
        return self.run / CALLS / f"{start:07d}.safetensors"

    def _most_recorded(self) -> float:
        calibrating = max(_FEWEST, self.config.conversion.examples)
        return math.inf if self.trains_on_calls else calibrating
