"""A whole Aquarius run: from a config and data to a packed model and its report."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from discreta.aquarius.config import Config
from discreta.aquarius.data.batches import CachedBatches
from discreta.aquarius.data.encoded import encode
from discreta.aquarius.data.splits import Splits
from discreta.aquarius.evaluation.copying import find_neighbours
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.report import write_results
from discreta.aquarius.evaluation.scoring import generate, grid_prompts, prompt_agreement
from discreta.aquarius.evaluation.seen import record_training_images
from discreta.aquarius.lowbit import backends
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.run.choosing import choose_workflow
from discreta.aquarius.run.plan import Plan, make_plan, resumed_config
from discreta.aquarius.run.previews import Previews
from discreta.aquarius.storage.model_file import FILE_NAME
from discreta.config import as_config
from discreta.console import is_main_process, note
from discreta.data.captioned import Captioned
from discreta.files import PathLike
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.budget import fitted_to_budget
from discreta.training.disk import check_room
from discreta.training.logs import read_rows
from discreta.training.loop import Trainer
from discreta.training.run_folder import amend_record, open_run
from discreta.training.world import World, join_world

_FROM_THE_LOG = (
    *("step", "val_loss", "val_count"),
    *("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_count"),
)
_MOST_VALIDATION = 500


@borrowed_generators()
def train(
    config: Config | PathLike | None = None, *, train_data: Any = None, validation_data: Any = None
) -> Path:
    """Train or resume, pack, sample, write the report, and return the run's folder.

    `config` may be a YAML file or the name of a recipe. The data sets, if given, take the place
    of `data.path`; their items are (image, caption) or (image, list of captions).
    """
    datasets = {"train": train_data, "validation": validation_data}
    given = {k: Captioned.from_dataset(data) for k, data in datasets.items() if data is not None}
    run, config, splits = fit(as_config(Config, config), given)
    if is_main_process():
        _sample_and_report(run, config, splits)
    return run


@borrowed_generators()
def fit(
    config: Config, given: Mapping[str, Captioned] | None = None
) -> tuple[Path, Config, Splits]:
    """Train or resume, and pack. Return the run's folder, its whole config and its splits."""
    with join_world(config.device) as world, tempfile.TemporaryDirectory() as scratch:
        config = resumed_config(config, bool(given))
        workflow = choose_workflow(config)
        plan = make_plan(config, given, world.device, Path(scratch), workflow.keeps_inputs)
        config = plan.config
        backends.choose(_final_backend(config), config.model.mode, world.device, None)  # or refuse
        make_task = workflow.task_maker(plan, world.device)
        note(f"{plan.splits}; {config.data.image_size} px; text encoder {config.text.encoder}")
        with open_run(config, world, plan.identity, plan.counts, aquarius=plan.header) as run:
            world.on_first(lambda: plan.encoders.copy_encoders(run / "model"))
            world.on_first(lambda: record_training_images(run, plan.splits.train))
            unet = _initial_unet(plan).to(world.device)
            previews = world.keep_on_first(lambda: _previews(plan, unet, run))
            batches, validation = cached_batches(plan, unet, world, run)
            plan.text.release()
            task = make_task(unet, plan, batches, validation, world, previews)
            if config.train.minutes:
                config = fitted_to_budget(task, config, world, run)
                task.plan = replace(plan, config=config)
                world.on_first(lambda: amend_record(run, config, aquarius=task.plan.header))
            Trainer(task, config, world, run).fit()
    return run, config, plan.splits


def _previews(plan: Plan, unet: Any, run: Path) -> Previews:
    config, pipeline = plan.config, AquariusPipeline(unet, plan.text, plan.codec, plan.encoders)
    prompts = grid_prompts(config.evaluation, config.data, plan.splits)
    return Previews(pipeline, prompts, plan.splits.validation, config.evaluation, run / "report")


def cached_batches(
    plan: Plan, unet: Any, world: World, run: Path
) -> tuple[CachedBatches, CachedBatches]:
    """Fill the cache, and return the training and the validation batches.

    The first rank alone names the shards: another node may see other times on the same files.
    """
    config, splits = plan.config, plan.splits
    stride = -(-len(splits.validation) // _MOST_VALIDATION)
    held_out = splits.validation.subset(np.arange(0, len(splits.validation), stride))
    wanted = [(splits.train, plan.buckets), (held_out, plan.buckets_of(held_out))]
    reserved = world.on_first(lambda: check_room(run, unet, config.train, keeps_best=False))
    train, validation = world.on_first(
        lambda: encode(wanted, config.data, run, plan.text, plan.codec, reserved)
    )
    cached = partial(CachedBatches, process=config.diffusion.process)
    is_large = plan.codec.source is not None
    return (
        cached(train, config.train, config.seed, config.diffusion.caption_dropout, is_large),
        cached(validation, config.train, config.seed),
    )


def _initial_unet(plan: Plan) -> Any:
    seed_globals(plan.config.seed, Stream.WEIGHTS)
    unet = plan.blueprint.build()
    if plan.earlier:
        unet.load_state_dict(plan.earlier.weights_for(plan.blueprint))
    if plan.config.model.gradient_checkpointing:
        adapter_of(unet).checkpoint_gradients(unet)
    return unet


def _final_backend(config: Config) -> str:
    return "dense" if config.model.mode == "float" else config.evaluation.backend


def _sample_and_report(run: Path, config: Config, splits: Splits) -> None:
    pipeline = AquariusPipeline.from_pretrained(run, _final_backend(config), device=config.device)
    history = read_rows(run)
    metrics: dict[str, Any] = {
        **{key: value for row in history for key, value in row.items() if key in _FROM_THE_LOG},
        "backend": pipeline.unet.backend,
        "file_bytes": (run / "model" / FILE_NAME).stat().st_size,
    }
    prompts = grid_prompts(config.evaluation, config.data, splits)
    images: list[Any] = []
    if splits.labelled and len(splits.labelled[0].classes) > 1:
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device, crop=config.data.crop)
        measured, judged = prompt_agreement(
            pipeline, judge, held_out, config.data, config.evaluation.count
        )
        metrics |= {"split": splits.final_name, **measured}
        images = [] if config.evaluation.prompts else judged[: len(prompts)]  # the grid's own
    if len(images) < len(prompts):
        images = generate(pipeline, pipeline.encode_prompt(prompts, warn_of_losses=False))
    neighbours = find_neighbours(images, splits.train, splits.final, crop=config.data.crop)
    write_results(run / "report", images, prompts, history, metrics, neighbours)
