"""A source that a model of Aquarius can reproduce becomes a run like any other.

Its teacher draws in our own pipeline, as its student will, and the two train side by side on those
pictures with fresh noise. So `eval`, `export`, `distill` and fine-tuning take the result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from discreta.aquarius.config import Config, PipelineConfig
from discreta.aquarius.conversion.recording import Recorded
from discreta.aquarius.conversion.target import (
    CALLS,
    PICTURES,
    ROUNDED,
    TEACHER,
    USUAL_TRAINING,
    Drawer,
    Target,
)
from discreta.aquarius.data.batches import CachedBatches, conditioning
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.evaluation.scoring import generate, grid_prompts
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.packed_file import PACKED
from discreta.aquarius.networks.adapter import Adapter
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.run.plan import Plan, make_plan, resumed_config
from discreta.aquarius.run.workflow import cached_batches, fit
from discreta.aquarius.storage.frozen_encoders import read_settings
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile, find_model_file
from discreta.aquarius.storage.pretrained import write_as_aquarius
from discreta.aquarius.storage.provenance import shareable
from discreta.aquarius.storage.stored import StoredModel
from discreta.config import chosen_keys
from discreta.console import note
from discreta.devices import fastest_dtype
from discreta.files import remove
from discreta.training.checkpoints import Checkpoints
from discreta.training.run_folder import RECORD
from discreta.training.world import World

_PLACES = {"teacher": TEACHER, "rounded": ROUNDED, "student": "model"}
_POSITIONS_A_CALL = 2**13


class AsAquarius(Target):
    trains_on_calls = False
    further_roles = ("time_emb_proj",)  # their inputs lie on one curve, which few codes can follow

    def check(self) -> None:
        stages = self.stages
        has_trained = (self.run / RECORD).exists()  # and then the student's run checks the data
        if stages.config.data.path and "data" in stages.results and not has_trained:
            stages.world.on_first(lambda: stages.check_data(self._plan().fingerprint))

    def teacher_weights(self) -> tuple[Blueprint, Mapping[str, Tensor]]:
        request, folder = self.stages.request, self.run / TEACHER
        if not (folder / FILE_NAME).exists():
            note(f"copying {request.name} to {folder}")
            folder.mkdir(exist_ok=True)
            if isinstance(request.source, StoredModel):
                request.source.encoders.write_folder(request.source.packed(), folder)
            else:
                write_as_aquarius(request.source, folder)
        file = ModelFile.read(folder / FILE_NAME)
        weights = {key: file.unquantized(key) for key in file.tensors}
        return replace(file.blueprint, **self.stages.kind), weights

    def open(self, stage: str) -> Drawer:
        config, device = self.stages.config, self.stages.world.device
        path = self.run / _PLACES[stage]
        backend = "dense" if stage == "teacher" else config.evaluation.backend
        dtype = fastest_dtype(device) if stage == "teacher" else None
        pipeline = AquariusPipeline.from_pretrained(path, backend, device=device, dtype=dtype)
        pipeline.set_progress_bar_config(disable=True)
        pipeline.safety_checker = None
        pipeline.cuda_graphs &= stage != "teacher"  # a graph's replay runs no hook
        if stage == "teacher" and "drawn" not in self.stages.results:
            pipeline.text_encoder.warn_of_losses(self.stages.request.prompts)
        solver = self._final_config().sampling.solver if "data" in self.stages.results else None

        def draw(
            prompts: Sequence[str], seed: int, steps: int, guidance: float | None
        ) -> list[Image.Image]:
            encoded = pipeline.encode_prompt(prompts, warn_of_losses=False)
            options = {"num_inference_steps": steps, "guidance_scale": guidance, "solver": solver}
            return generate(pipeline, encoded, seed=seed, batch_size=len(prompts), **options)

        return Drawer(pipeline.unet, draw, find_model_file(path).stat().st_size)

    def process(self) -> Process:
        return self._teacher_settings().diffusion.process

    def calibration(self, denoiser: nn.Module) -> Sequence[Call]:
        """The teacher's own calls have few timesteps, and noised pictures fill in the others."""
        plan = self._plan()
        batches, _ = cached_batches(plan, denoiser, World(self.stages.world.device), self.run)
        plan.text.release()
        recorded = Recorded(sorted((self.run / CALLS).glob("*.safetensors")))
        return _Joined(recorded, _NoisedImages(batches, adapter_of(denoiser), plan.config))

    def write_rounded(self, file: ModelFile) -> str:
        plan = self._plan()
        pipeline = plan.encoders.described(plan.encoders.local)
        training = shareable(plan.training | {"step": 0})
        replace(file, pipeline=pipeline, training=training).write(self.run / ROUNDED)
        return plan.fingerprint

    def write_untrained(self, training: Mapping[str, int]) -> None:
        rounded = StoredModel.open(self.run / ROUNDED)
        file = replace(rounded.file, training={**rounded.file.training, **training})
        rounded.encoders.write_folder(file, self.run / "model")

    def train(self, config: Config) -> None:
        self.stages.world.on_first(self._clear_untrained)
        fit(self._student_config(config, ROUNDED))

    def sampling(self) -> tuple[int, float | None]:
        sampling = self._final_config().sampling
        return sampling.steps, sampling.guidance_scale

    def shown_prompts(self) -> list[str]:
        request, config = self.stages.request, self._final_config()
        if not request.config.data.path:
            return request.prompts
        splits = make_splits(config if request.takes else config.updated({"text.encoder": None}))
        return grid_prompts(config.evaluation, config.data, splits)

    def _clear_untrained(self) -> None:
        """Make way for the training, after a conversion that left it out."""
        if not (self.run / RECORD).exists():
            for name in ("model", "report"):
                remove(self.run / name)

    def _teacher_settings(self) -> PipelineConfig:
        path = self.run / TEACHER / FILE_NAME
        return read_settings(PACKED.peek(path)["pipeline"], path)

    def _final_config(self) -> Config:
        return resumed_config(self._student_config(self.stages.config, ROUNDED))

    def _plan(self) -> Plan:
        """Return the plan of a run that would start from the teacher itself."""
        config = resumed_config(self._student_config(self.stages.config, TEACHER))
        return make_plan(config, None, self.stages.world.device, self.run, keeps_inputs=True)

    def _student_config(self, config: Config, start: str) -> Config:
        run, own = self.run, self._teacher_settings()
        if not Checkpoints(run).steps():  # or it resumes with its own
            inherited = {
                "sampling": own.sampling.model_dump(),
                "diffusion.caption_dropout": own.diffusion.caption_dropout,
            }
            if "optimizer.lr" not in chosen_keys(config):
                # A rounded UNet is so near its teacher that a few large steps only harm it.
                config = config.with_defaults({"optimizer.full_lr_steps": 1000})
            config = config.with_defaults(inherited).with_defaults(USUAL_TRAINING)
        return config.with_defaults({"data.path": run / PICTURES}).updated(
            {
                "output_dir": run,
                "model.init_from": run / start,
                "teacher": {"path": run / TEACHER, "goal": "outputs"},
            }
        )


@dataclass(frozen=True)
class _Joined(Sequence[Call]):
    first: Sequence[Call]
    second: Sequence[Call]

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, index: Any) -> Any:
        count = len(self.first)
        return self.first[index] if index < count else self.second[index - count]


@dataclass(frozen=True)
class _NoisedImages(Sequence[Call]):
    """Calls on the student's images of the commonest size, each time with other noise."""

    batches: CachedBatches
    adapter: Adapter
    config: Config

    def __len__(self) -> int:
        return max(self.config.conversion.examples, 16)

    def __getitem__(self, index: Any) -> Any:
        data = self.batches.data
        (width, height), members = max(data.buckets.items(), key=lambda item: len(item[1]))
        count = min(4, max(1, _POSITIONS_A_CALL * data.factor**2 // (width * height)))
        draw = range(len(self))[index]
        chosen = np.random.default_rng([self.config.seed, draw]).choice(members, count)
        batch = self.batches.load(2**40 + draw, chosen, slice(None))
        clean, timesteps = batch["latents"].float(), batch["timesteps"]
        noisy, _ = self.config.diffusion.process.noised(clean, batch["noise"], timesteps)
        return _call_of(self.adapter, noisy, timesteps, conditioning(batch, self.config.text))


def _call_of(adapter: Adapter, *inputs: Any) -> Call:
    """Return the call that the adapter makes of a network."""
    calls = []

    def network(*args: Any, **kwargs: Any) -> SimpleNamespace:
        calls.append(Call(args, kwargs))
        return SimpleNamespace(sample=None)  # as a UNet of diffusers answers

    adapter.predict(network, *inputs)
    return calls[0]
