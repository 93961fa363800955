"""Aquarius as a task for the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from discreta.aquarius.config import Config
from discreta.aquarius.data import cache
from discreta.aquarius.data.batches import CachedBatches, batch_size_at
from discreta.aquarius.data.splits import Splits
from discreta.aquarius.diffusion.process import diffusion_loss
from discreta.aquarius.evaluation.metrics import saturation
from discreta.aquarius.evaluation.report import write_grid, write_run_report
from discreta.aquarius.evaluation.scoring import ClipTest, generate, grid_prompts
from discreta.aquarius.pipeline import AquariusPipeline
from discreta.aquarius.run.monitors import CodeWatch, enforce_guards, probe
from discreta.aquarius.storage.model_file import ModelFile
from discreta.devices import autocast, autocast_dtype
from discreta.training.task import Batch, Row, Task
from discreta.training.world import World

_MOST_VALIDATION = 500


class DiffusionTask(Task):
    """Making one fills the cache, after which the text encoder is no longer held."""

    batches: CachedBatches

    def __init__(
        self,
        pipeline: AquariusPipeline,
        splits: Splits,
        config: Config,
        world: World,
        run: Path,
        training: dict[str, Any],
    ) -> None:
        self.pipeline, self.config, self.world, self.run = pipeline, config, world, run
        self.model, self.training = pipeline.unet, training
        self.codes = CodeWatch(self.model)
        self.folder = Path(config.data.cache_dir or run / "cache").expanduser()
        stride = -(-len(splits.validation) // _MOST_VALIDATION)
        validation = splits.validation.subset(np.arange(0, len(splits.validation), stride))
        encoders = (pipeline.text_encoder, pipeline.codec)
        self.batches = CachedBatches(splits.train, config, self.folder, *encoders)
        self.validation = CachedBatches(validation, config, self.folder, *encoders)
        self.prompts = grid_prompts(config, splits)
        self.clip: ClipTest | None = None

        def prepare() -> None:
            evaluation = config.evaluation
            if evaluation.track_clip:
                arguments = (evaluation.clip_model, evaluation.clip_captions)
                self.clip = ClipTest(pipeline, splits.validation, *arguments)
            self.encoded_prompts = pipeline.encode_prompt(self.prompts, warn_of_losses=False)
            pipeline.text_encoder.warn_of_losses(
                [*self.batches.texts[1:], *self.validation.texts[1:]]
            )
            jobs = self.batches.jobs(splits.train, *encoders)
            jobs += self.validation.jobs(validation, *encoders)
            cache.fill(self.folder, jobs, private=config.data.cache_dir is None)
            pipeline.release_text_encoder()

        world.on_first(prepare)
        self.example = self.batches.load(0, self.batches.order.indices(0), slice(0, 1))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._losses(model, batch).mean()

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        context, mask = batch["context"].float(), batch["mask"] if self.config.text.mask else None
        return diffusion_loss(
            lambda noisy, t: model(noisy, t, context, encoder_attention_mask=mask).sample,
            batch["latents"].float(),
            batch["noise"],
            batch["timesteps"],
            self.config.diffusion.prediction,
            self.config.diffusion.min_snr,
        )

    def inspect(self, history: Sequence[Row]) -> Row:
        row = probe(self.model, self.example["latents"].shape[1:], self.example["context"])
        if self.config.evaluation.guards:
            enforce_guards([*history[-2:], row])
        return row | self.codes.measure()

    def evaluate(self, model: nn.Module, step: int, history: Sequence[Row]) -> Row:
        device = self.world.device
        with autocast(device, autocast_dtype(device, self.config.train.precision)):
            losses = np.concatenate(self.world.gather(self._validation_losses(model)))
        row = {"val_count": len(losses), "val_loss": float(losses.mean())}
        row |= self.world.on_first(lambda: self._sample(model, step))
        key = "clip_ratio" if "clip_ratio" in row else "val_loss"
        earlier = [past for past in history if key in past]
        row |= saturation([*(r["step"] for r in earlier), step], [r[key] for r in (*earlier, row)])
        rows = [*history, {"step": step, **row}]
        self.world.on_first(lambda: write_run_report(self.run / "report", rows))
        return row

    def _validation_losses(self, model: nn.Module) -> np.ndarray:
        """Return the losses of this rank's images, each with noise that is its own for good."""
        config, world, losses = self.config, self.world, [np.empty(0)]
        for size, members in self.validation.buckets.items():
            whole = batch_size_at(size, config, self.pipeline.codec.factor)
            part = max(1, whole // world.size // config.train.accumulation)
            mine = members[world.share(len(members))]
            for start in range(0, len(mine), part):
                batch = self.validation.fixed(mine[start : start + part])
                batch = {name: tensor.to(world.device) for name, tensor in batch.items()}
                losses.append(self._losses(model, batch).cpu().numpy())
        return np.concatenate(losses)

    def _sample(self, model: nn.Module, step: int) -> Row:
        self.pipeline.unet = model
        images = generate(self.pipeline, self.encoded_prompts)
        write_grid(self.run / "report" / "samples" / f"step-{step:08d}.png", images, self.prompts)
        return self.clip(self.pipeline)[0] if self.clip else {}

    def export(self, model: nn.Module, folder: Path, step: int) -> None:
        file = replace(ModelFile.from_unet(model), training={**self.training, "step": step})
        self.pipeline.parts.write_folder(file, folder)

    def state_dict(self) -> dict[str, Tensor]:
        return self.codes.previous

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.codes.previous = {name: codes.clone() for name, codes in state.items()}
