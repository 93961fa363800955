"""The teacher's own pictures, as a data set like any other."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from discreta.aquarius.config import Config
from discreta.aquarius.evaluation.scoring import generate
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.console import progress
from discreta.files import replacing, write_text
from discreta.training.world import World

USUAL_COUNT = 1024
_FEWEST = 32
_SHARE_OF_BUDGET = 0.08
# Far from the seeds that users try, so that their pictures are new to the student, and below 2**32,
# because the CPU's generator drops the higher bits.
_FIRST_SEEDS = 2**31, 2**31 + 2**30


class TeacherSampler:
    def __init__(
        self, teacher: AquariusPipeline, prompts: Sequence[str], config: Config, folder: Path
    ) -> None:
        self.teacher, self.config, self.folder = teacher, config, folder
        self.prompts = [
            prompts[i] for i in np.random.default_rng(config.seed).permutation(len(prompts))
        ]
        self.first_seed = int(np.random.default_rng(config.seed).integers(*_FIRST_SEEDS))
        positions = teacher.settings.height * teacher.settings.width // teacher.codec.factor**2
        self.batch_size = min(
            _FEWEST, max(1, (2**16 if teacher.device.type == "cuda" else 2**14) // positions)
        )
        teacher.set_progress_bar_config(disable=True)

    def count(self, ranks: int) -> int:
        """Return how many pictures to draw. Under a time budget, the first batch tells."""
        asked, minutes = self.config.conversion.samples, self.config.train.minutes
        if asked or not minutes:
            return asked or USUAL_COUNT
        start = time.perf_counter()
        self._draw(range(self.batch_size))
        batches = int(_SHARE_OF_BUDGET * 60 * minutes / (time.perf_counter() - start)) * ranks
        return min(USUAL_COUNT, max(_FEWEST, batches * self.batch_size))

    def fill(self, count: int, world: World) -> None:
        """Draw those of `count` pictures that are missing. The ranks share the work."""
        batches = [range(count)[i : i + self.batch_size] for i in range(0, count, self.batch_size)]
        for batch in progress(batches[world.rank :: world.size], "the teacher draws"):
            if not all(self._path(number).exists() for number in batch):
                self._draw(batch)
        world.gather(None)

    def _draw(self, numbers: range) -> None:
        prompts, settings = (
            [self.prompts[n % len(self.prompts)] for n in numbers],
            self.config.teacher,
        )
        images = generate(
            self.teacher,
            self.teacher.encode_prompt(prompts, warn_of_losses=False),
            seed=self.first_seed + numbers.start,
            batch_size=self.batch_size,
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance_scale,
        )
        for number, prompt, image in zip(numbers, prompts, images, strict=True):
            if prompt:
                write_text(self._path(number).with_suffix(".txt"), prompt)
            with replacing(self._path(number)) as scratch:
                image.save(scratch)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:07d}.png"
