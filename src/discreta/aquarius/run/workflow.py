"""A whole Aquarius run: from a config and data to a packed model and its report."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from discreta.aquarius.config import Config
from discreta.aquarius.data.batches import CachedBatches
from discreta.aquarius.data.encoded import encode
from discreta.aquarius.data.splits import Splits
from discreta.aquarius.evaluation.scoring import grid_prompts
from discreta.aquarius.evaluation.seen import record_training_images
from discreta.aquarius.lowbit import backends
from discreta.aquarius.lowbit.custom import GroupFunction
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.run.choosing import choose_workflow
from discreta.aquarius.run.plan import Plan, make_plan, resumed_config
from discreta.aquarius.run.previews import Previews
from discreta.aquarius.run.reporting import final_backend, sample_and_report
from discreta.aquarius.run.task import Workflow
from discreta.aquarius.run.user_code import NO_CODE, UserCode
from discreta.callbacks import Callback
from discreta.config import Overrides, as_config
from discreta.console import is_main_process, note
from discreta.data.captioned import Captioned
from discreta.devices import resolve_device
from discreta.files import PathLike
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.budget import fitted_to_budget
from discreta.training.disk import check_room
from discreta.training.finished_run import Run, checked, finished
from discreta.training.loop import Trainer
from discreta.training.placement import needs_weights
from discreta.training.run_folder import amend_record, folder_of, open_run
from discreta.training.supplied import ModuleSource
from discreta.training.world import World, join_world

_MOST_VALIDATION = 500
_RESULTS = ("model/unet.safetensors", "report/samples.png")


@borrowed_generators()
def train(
    config: Config | Mapping[str, Any] | PathLike | None = None,
    *,
    overrides: Overrides | None = None,
    train_data: Any = None,
    validation_data: Any = None,
    network: ModuleSource | None = None,
    quantizer: GroupFunction | None = None,
    callbacks: Iterable[Callback] = (),
) -> Run:
    """Train or resume, pack, sample, write the report, and return the run's folder.

    `config` may be a YAML file or the name of a recipe, and `overrides` changes keys of it. The
    data sets take the place of `data.path`; their items are (image, caption) or (image, captions).

    `network(x, timesteps, context, mask)` takes the place of the UNet, and returns a tensor like
    `x`. A copy of it trains, with `model.mode` applied unless it has low-bit layers already.
    `quantizer(groups)` takes weights [G, group size], and returns their codes and G scales.
    """
    callbacks = checked(callbacks)
    config = as_config(Config, config, overrides)
    given = _captioned(train_data, validation_data)
    run, config, splits = fit(config, given, UserCode(network, quantizer), callbacks)
    if is_main_process():
        sample_and_report(run, config, splits, network)
    return finished(run, callbacks)


@borrowed_generators()
def fit(
    config: Config,
    given: Mapping[str, Captioned] | None = None,
    code: UserCode = NO_CODE,
    callbacks: Sequence[Callback] = (),
) -> tuple[Path, Config, Splits]:
    """Train or resume, and pack. Return the run's folder, its whole config and its splits."""
    with (
        join_world(config.device) as world,
        _planned(config, given, code, world.device) as (plan, workflow),
    ):
        config = plan.config
        backends.choose(final_backend(config), config.model.mode, world.device, None)  # or refuse
        make_task = workflow.task_maker(plan, world.device)
        note(f"{plan.splits}; {config.data.image_size} px; text encoder {config.text.encoder}")
        first = plan.network.started_from(folder_of(config)) if plan.network else {}
        with open_run(
            config,
            world,
            plan.identity,
            plan.counts,
            results=_RESULTS,
            aquarius=plan.header,
            **first,
        ) as run:
            world.on_first(lambda: plan.encoders.copy_encoders(run / "model"))
            world.on_first(lambda: record_training_images(run, plan.splits.train))
            network = _initial_network(plan, needs_weights(world, config.train.shard))
            previews = world.keep_on_first(lambda: _previews(plan, network, run))
            batches, validation = cached_batches(plan, network, world, run)
            plan.text.release()
            task = make_task(network, plan, batches, validation, world, previews)
            if config.train.minutes:
                config = fitted_to_budget(task, config, world, run)
                task.plan = replace(plan, config=config)
                world.on_first(lambda: amend_record(run, config, aquarius=task.plan.header))
            Trainer(task, config, world, run, callbacks).fit()
    return run, config, plan.splits


@contextmanager
def planned(
    config: Config,
    *,
    train_data: Any = None,
    validation_data: Any = None,
    network: ModuleSource | None = None,
    quantizer: GroupFunction | None = None,
) -> Iterator[Plan]:
    """Yield the plan that `train` would follow with these arguments. Nothing lasting is written."""
    given = _captioned(train_data, validation_data)
    code = UserCode(network, quantizer)
    with _planned(config, given, code, resolve_device(config.device)) as (plan, _):
        yield plan


@contextmanager
def _planned(
    config: Config, given: Mapping[str, Captioned] | None, code: UserCode, device: torch.device
) -> Iterator[tuple[Plan, Workflow]]:
    config = resumed_config(config, bool(given))
    workflow = choose_workflow(config)
    with tempfile.TemporaryDirectory() as scratch:
        yield make_plan(config, given, device, Path(scratch), workflow.keeps_inputs, code), workflow


def _captioned(train_data: Any, validation_data: Any) -> dict[str, Captioned]:
    datasets = {"train": train_data, "validation": validation_data}
    return {k: Captioned.from_dataset(data) for k, data in datasets.items() if data is not None}


def _previews(plan: Plan, network: nn.Module, run: Path) -> Previews:
    config = plan.config
    pipeline = AquariusPipeline(network, plan.text, plan.codec, plan.encoders)
    prompts = grid_prompts(config.evaluation, config.data, plan.splits)
    return Previews(pipeline, prompts, plan.splits.validation, config.evaluation, run / "report")


def cached_batches(
    plan: Plan, network: nn.Module, world: World, run: Path
) -> tuple[CachedBatches, CachedBatches]:
    """Fill the cache, and return the training and the validation batches.

    The first rank alone names the shards: another node may see other times on the same files.
    """
    config, splits = plan.config, plan.splits
    stride = -(-len(splits.validation) // _MOST_VALIDATION)
    held_out = splits.validation.subset(np.arange(0, len(splits.validation), stride))
    wanted = [(splits.train, plan.buckets), (held_out, plan.buckets_of(held_out))]
    reserved = world.on_first(lambda: check_room(run, network, config.train, keeps_best=False))
    train, validation = world.on_first(
        lambda: encode(wanted, config.data, run, plan.text, plan.codec, reserved)
    )
    cached = partial(CachedBatches, process=config.diffusion.process)
    is_large = plan.codec.source is not None
    return (
        cached(train, config.train, config.seed, config.diffusion.caption_dropout, is_large),
        cached(validation, config.train, config.seed),
    )


def _initial_network(plan: Plan, with_weights: bool) -> nn.Module:
    """Return the network on the CPU. The trainer moves it, whole or in shards."""
    seed_globals(plan.config.seed, Stream.WEIGHTS)
    network = plan.network.module if plan.network else plan.blueprint.build(with_weights)
    if plan.earlier and with_weights:
        weights = plan.earlier.weights_for(plan.blueprint, network)
        network.load_state_dict(weights, strict=not plan.network)  # a tied weight is stored once
    if plan.config.model.gradient_checkpointing:
        adapter_of(network).checkpoint_gradients(network)
    return network
