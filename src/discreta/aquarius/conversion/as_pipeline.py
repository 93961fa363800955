"""Any other source stays its own pipeline, with a packed denoiser and all its other parts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from discreta.aquarius.config import Config, DiffusionSection
from discreta.aquarius.conversion.paging import is_crowding, own_denoiser
from discreta.aquarius.conversion.recording import Recorded
from discreta.aquarius.conversion.replaying import ReplayTask
from discreta.aquarius.conversion.target import CALLS, ROUNDED, USUAL_TRAINING, Drawer, Target
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.pipeline import stock
from discreta.aquarius.storage.any_model import load_packed
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile
from discreta.aquarius.storage.pretrained import diffusion_of, public_source
from discreta.aquarius.storage.stock import StockPipeline
from discreta.config import chosen_keys
from discreta.console import warn
from discreta.devices import frozen_dtype
from discreta.errors import DiscretaError
from discreta.randomness import Stream, seed_globals
from discreta.training.budget import fitted_to_budget
from discreta.training.checkpoints import Checkpoints
from discreta.training.loop import Trainer
from discreta.training.resuming import resumed
from discreta.training.run_folder import amend_record, open_run

_FOR_AQUARIUS = ("data.", "diffusion.", "sampling.", "evaluation.", "train.latent_pixels")
_DEFAULTS = {
    "sampling.steps": ["num_inference_steps"],
    "sampling.guidance_scale": ["guidance_scale"],
    "data.image_size": ["height", "width"],
}
"""The keys that become defaults of the result, with the pipeline's names for them."""
_HONOURED = {*_DEFAULTS, "evaluation.prompts", "evaluation.count", "evaluation.backend"}
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 8


class AsPipeline(Target):
    trains_on_calls = True

    @property
    def source(self) -> StockPipeline:
        assert isinstance(self.stages.request.source, StockPipeline)
        return self.stages.request.source

    @property
    def dtype(self) -> torch.dtype:
        return frozen_dtype(self.stages.world.device)

    def check(self) -> None:
        chosen = chosen_keys(self.stages.request.config)
        for key in chosen:
            if key.startswith(_FOR_AQUARIUS) and key not in _HONOURED:
                raise DiscretaError(
                    f"{key} has no use for {self.source.name}, which draws and samples in its own "
                    "way; leave it out"
                )
        results = self.stages.results
        asked = {name: chosen[key] for key in _DEFAULTS.keys() & chosen for name in _DEFAULTS[key]}
        before = results.get("sampling", {})
        if "batch" in results and asked.get("height") not in (None, before.get("height")):
            self.stages.refuse(f"data.image_size was {before.get('height')}")
        results["sampling"] = before | asked
        if "batch" in results and results["sampling"] != before:
            self.stages.world.on_first(self.stages.save)

    def teacher_weights(self) -> tuple[Blueprint, Mapping[str, Tensor]]:
        """The layers of the repeated blocks are low-bit. The few at the ends are fragile."""
        blueprint = replace(self.source.blueprint(), **self.stages.kind)
        skeleton = blueprint.skeleton()
        lists = [name for name, part in skeleton.named_modules() if isinstance(part, nn.ModuleList)]
        layers = {
            name: list(layer.weight.shape)
            for name, layer in blueprint.low_bit(skeleton).items()
            if any(name.startswith(f"{blocks}.") for blocks in lists)
        }
        return replace(blueprint, layers=layers or None), self.source.weights(self.source.denoiser)

    def open(self, stage: str) -> Drawer:
        source, device = self.source, self.stages.world.device
        sampling = self.stages.results["sampling"]
        dtype = self.dtype  # for every stage, since a seed's noise depends on its type
        parts: dict[str, Any] = {"safety_checker": None} if "safety_checker" in source.parts else {}
        files = source.files(source.denoiser)
        if stage != "teacher":
            student = self.run / "model" / source.denoiser / FILE_NAME
            files = [self.run / ROUNDED if stage == "rounded" else student]
            backend = self.stages.config.evaluation.backend
            narrow = None if dtype == torch.float32 else dtype
            parts[source.denoiser] = load_packed(files[0], backend, device, narrow)
        elif is_crowding(source.blueprint().skeleton(), dtype, device):
            parts[source.denoiser] = own_denoiser(*self.teacher_weights(), dtype, device, self.run)
        pipeline = source.load(device, dtype, **parts)
        stock.keywords(pipeline, sampling)  # or refuse
        if stage == "teacher" and "drawn" not in self.stages.results:
            _check_prompts(pipeline, self.stages.request.prompts)

        def draw(
            prompts: Sequence[str], seed: int, steps: int, guidance: float | None
        ) -> list[Image.Image]:
            seed_globals(seed, Stream.TRAINING_NOISE)  # some give their scheduler no generator
            settings = sampling | {"num_inference_steps": steps}
            settings |= {} if guidance is None else {"guidance_scale": guidance}
            return stock.draw(pipeline, prompts, range(seed, seed + len(prompts)), **settings)

        file_bytes = sum(file.stat().st_size for file in files)
        return Drawer(stock.denoiser_of(pipeline), draw, file_bytes)

    def process(self) -> Process | None:
        keys = diffusion_of(self.source)
        return DiffusionSection(**keys).process if keys else None

    def calibration(self, denoiser: nn.Module) -> Sequence[Call]:
        return Recorded(self._call_files()[0], self.dtype)

    def write_rounded(self, file: ModelFile) -> None:
        training = {"source": public_source(self.source), "step": 0}
        replace(file, training=training).write(self.run / ROUNDED)

    def write_untrained(self, training: Mapping[str, int]) -> None:
        file = ModelFile.read(self.run / ROUNDED)
        self._write(replace(file, training={**file.training, **training}), self.run / "model")

    def train(self, config: Config) -> None:
        world, run = self.stages.world, self.run
        if not Checkpoints(run).steps():
            config = config.with_defaults(USUAL_TRAINING)
        config = resumed(config.updated({"output_dir": run}))
        rounded = ModelFile.read(run / ROUNDED)
        pictures = self.stages.results["batch"]
        calls = math.ceil(config.train.batch_size / pictures)
        passes = math.ceil(calls / world.size)
        if config.train.accumulation > passes:
            raise DiscretaError(
                f"the calls were recorded with {pictures} pictures each and cannot be cut, so "
                f"train.accumulation is {passes} at most; choose another --out for smaller ones"
            )
        parts = {"train.accumulation": passes}
        with open_run(config, world, {"model": rounded.blueprint.header()}):
            learned, held_out = map(Recorded, self._call_files())
            task = ReplayTask(
                rounded, learned, held_out, calls, self.weigh(), self._write, config, world
            )
            if config.train.minutes:
                steps = fitted_to_budget(task, config.updated(parts), world, run).train.steps
                config = config.updated({"train.steps": steps})
                world.on_first(lambda: amend_record(run, config))
            Trainer(task, config.updated(parts), world, run).fit()

    def sampling(self) -> tuple[int, float | None]:
        own, teacher = self.stages.results["sampling"], self.stages.config.teacher
        steps = own.get("num_inference_steps", teacher.steps)
        return steps, own.get("guidance_scale", teacher.guidance_scale)

    def _call_files(self) -> tuple[list[Path], list[Path]]:
        """Return those to learn from, and those to validate on."""
        results = self.stages.results
        starts = range(0, results["pictures"], results["batch"])
        files = [self.run / CALLS / f"{start:07d}.safetensors" for start in starts]
        held_out = min(_MOST_HELD_OUT, math.ceil(_HELD_OUT_SHARE * len(files)))
        return files[:-held_out], files[-held_out:]

    def _write(self, file: ModelFile, folder: Path) -> None:
        self.source.write(file, folder, self.stages.results["sampling"])


def _check_prompts(pipeline: Any, prompts: Sequence[str]) -> None:
    stock.subject(pipeline, prompts)  # or refuse an unknown class
    tokenizer, limit = stock.main_tokenizer(pipeline)
    if tokenizer is None:
        return
    if cut := [prompt for prompt in prompts if stock.token_count(tokenizer, prompt) > limit]:
        warn(
            f"{len(cut):,} of {len(prompts):,} prompts are cut to {limit} tokens: {cut[0][:60]!r}…"
        )
