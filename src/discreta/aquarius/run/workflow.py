"""A whole Aquarius run: from a config and data to a packed model and its report."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from discreta.aquarius.config import Config
from discreta.aquarius.data.splits import Splits
from discreta.aquarius.diffusion.unet import build_unet
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.report import write_results
from discreta.aquarius.evaluation.scoring import generate, grid_prompts, prompt_agreement
from discreta.aquarius.pipeline import AquariusPipeline
from discreta.aquarius.run.plan import Plan, make_plan
from discreta.aquarius.run.task import DiffusionTask
from discreta.aquarius.storage.model_file import FILE_NAME
from discreta.console import is_main_process, note
from discreta.data.captioned import Captioned
from discreta.training.loading import seed_globals
from discreta.training.logs import read_rows
from discreta.training.loop import Trainer
from discreta.training.run_folder import open_run
from discreta.training.world import join_world

_FROM_THE_LOG = ("step", "val_loss", "clip_ratio", "clip_ratio_low", "clip_ratio_high")


def train(
    config: Config | None = None, *, train_data: Any = None, validation_data: Any = None
) -> Path:
    """Train or resume, pack, sample, write the report, and return the run's folder.

    The data sets, if given, take the place of `data.path`; their items are (image, caption)
    or (image, list of captions).
    """
    datasets = {"train": train_data, "validation": validation_data}
    given = {k: Captioned.from_dataset(data) for k, data in datasets.items() if data is not None}
    run, config, splits = fit(config or Config(), given)
    if is_main_process():
        _sample_and_report(run, config, splits)
    return run


def fit(
    config: Config, given: Mapping[str, Captioned] | None = None
) -> tuple[Path, Config, Splits]:
    """Train or resume, and pack. Return the run's folder, its whole config and its splits."""
    with join_world(config.device) as world, tempfile.TemporaryDirectory() as scratch:
        plan = make_plan(config, given, world.device, Path(scratch))
        config, splits, parts = plan.config, plan.splits, plan.parts
        note(f"{splits}; {config.data.image_size} px; text encoder {config.text.encoder}")
        fingerprint = splits.fingerprint()
        model = {"unet": plan.unet, **config.model.model_dump(include={"mode", "group_size"})}
        training = {
            "config": config.model_dump(mode="json"),
            "data_fingerprint": None if given else fingerprint,
        }
        identity = {
            "model": model,
            "data": {"fingerprint": fingerprint, "image_size": config.data.image_size},
            "encoders": {part: source.revision for part, source in parts.sources.items()},
            "text": config.text.model_dump(exclude={"encoder", "revision"}),
            "latents": {"factor": plan.codec.factor},
            "diffusion": config.diffusion.model_dump(include={"schedule", "prediction"}),
        }
        # With this record and the encoders, any checkpoint can be packed before the run ends.
        record = {**model, "pipeline": parts.described(parts.local), "training": training}
        with open_run(config, world, identity, aquarius=record) as run:
            world.on_first(lambda: parts.copy_encoders(run / "model"))
            unet = _initial_unet(plan).to(world.device)
            pipeline = AquariusPipeline(unet, plan.text, plan.codec, parts)
            task = DiffusionTask(pipeline, splits, config, world, run, training)
            Trainer(task, config, world, run).fit()
    return run, config, splits


def _initial_unet(plan: Plan) -> Any:
    model = plan.config.model
    seed_globals(plan.config.seed, 0)
    unet = build_unet(model.mode, group_size=model.group_size, **plan.unet)
    if plan.earlier:
        unet.load_state_dict(plan.earlier.latent_weights())
    if model.gradient_checkpointing:
        unet.enable_gradient_checkpointing()
    return unet


def _sample_and_report(run: Path, config: Config, splits: Splits) -> None:
    backend = "dense" if config.model.mode == "float" else config.evaluation.backend
    pipeline = AquariusPipeline.from_pretrained(run, backend, device=config.device)
    history = read_rows(run)
    metrics: dict[str, Any] = {
        **{key: value for row in history for key, value in row.items() if key in _FROM_THE_LOG},
        "backend": pipeline.unet.backend,
        "file_bytes": (run / "model" / FILE_NAME).stat().st_size,
    }
    prompts = grid_prompts(config, splits)
    images = generate(pipeline, pipeline.encode_prompt(prompts, warn_of_losses=False))
    if splits.labelled and len(splits.labelled[0].classes) > 1:
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device)
        measured, _ = prompt_agreement(pipeline, judge, held_out, config, config.evaluation.count)
        metrics |= {"split": splits.final_name, **measured}
    write_results(run / "report", images, prompts, history, metrics)
