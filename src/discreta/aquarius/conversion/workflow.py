"""A whole conversion: copy the teacher, let it draw, round it, train the student, and compare."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.comparison import REPORT_FILES, write_comparison
from discreta.aquarius.conversion.drawing import TeacherSampler
from discreta.aquarius.conversion.request import SOURCE_DIGEST, Request
from discreta.aquarius.conversion.rounding import round_teacher, spare_bytes
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.evaluation.scoring import grid_prompts
from discreta.aquarius.lowbit import backends
from discreta.aquarius.migrations import CONVERSION
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.run.plan import make_plan
from discreta.aquarius.run.workflow import cached_batches, fit
from discreta.aquarius.storage.frozen_encoders import read_settings
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile
from discreta.aquarius.storage.provenance import shareable
from discreta.aquarius.storage.stored import StoredModel
from discreta.config import chosen_keys, flatten
from discreta.console import duration, note, warn
from discreta.devices import fastest_dtype
from discreta.errors import DiscretaError
from discreta.files import check_replaceable, remove, unused_folder
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.checkpoints import Checkpoints
from discreta.training.run_folder import RECORD, lock
from discreta.training.world import World, join_world

_STATE, _TEACHER, _ROUNDED = "conversion.json", "teacher", "teacher/rounded.safetensors"
_BEFORE_TRAINING = {
    "seed": True,
    "model": {"mode", "group_size"},
    "teacher": {"steps", "guidance_scale"},
    "conversion": True,
}
_USUAL = {
    "train": {"steps": 1000, "batch_size": 8, "ema_decay": 0.95, "eval_every": 2000},
    "optimizer": {"name": "adamw", "lr": 2e-4, "betas": (0.9, 0.99)},
}
_SHARE_FOR_THE_REST, _LEAST_SHARE, _SHOWN = 0.15, 0.1, 8


@borrowed_generators()
def convert(request: Request, run: Path) -> None:
    start, run = time.perf_counter(), run.resolve()
    with join_world(request.config.device) as world:
        asked = request.config
        backends.choose(asked.evaluation.backend, asked.model.mode, world.device, None)  # or refuse
        state = world.on_first(lambda: _open_state(request, run))
        world.on_first(lambda: check_replaceable(*(run / "report" / name for name in REPORT_FILES)))
        if "seconds" not in state:
            state = _prepare(request, run, state, world)
            state["seconds"] = max(world.gather(time.perf_counter() - start))
            world.on_first(lambda: CONVERSION.write_json(run / _STATE, state))
        elif asked.data.path and "data" in state and not (run / RECORD).exists():
            resumed = request.with_defaults(state["settings"])
            world.on_first(lambda: _check_data(resumed, run, state["data"], world.device))
        is_done = state.get("is_exact") and not (request.asks_for_steps or (run / RECORD).exists())
        if is_done:
            note("the source is low-bit already and is kept exactly, so nothing trains")
        request = request.with_defaults(state["settings"])
        config = _student_config(request, run, run / _ROUNDED)
        models = {"teacher": run / _TEACHER, "rounded": run / _ROUNDED}
        if request.trains and not is_done:
            world.on_first(lambda: _clear_untrained(run))
            _, config, _ = fit(_within_budget(config, state["seconds"]))
            models["student"] = run
        else:
            world.on_first(lambda: _keep_untrained(run))
        if not world.rank:
            write_comparison(run, models, _shown_prompts(request, config), config)


def _open_state(request: Request, run: Path) -> dict[str, Any]:
    """Return what the folder records of its conversion, which must be the one that is asked for."""
    settings = request.config.model_dump(mode="json", include=_BEFORE_TRAINING)  # type: ignore[arg-type]
    if not (run / _STATE).exists():
        unused_folder(run)
        return {"inputs": request.inputs(), "settings": settings}
    state = CONVERSION.read_json(run / _STATE)
    config = request.config.with_defaults(state["settings"])
    settings = config.model_dump(mode="json", include=_BEFORE_TRAINING)  # type: ignore[arg-type]
    before = state["inputs"] | dict(flatten(state["settings"]))
    for key, value in (request.inputs() | dict(flatten(settings))).items():
        if before.get(key, value) != value:
            change = f"{key} was {before[key]} and is now {value}"
            if key == SOURCE_DIGEST:
                change = f"the source {request.name} has changed since it began"
            raise DiscretaError(
                f"{run}: it holds another conversion: {change}. Nothing was changed; choose "
                "another --out"
            )
    return state


def _prepare(request: Request, run: Path, state: dict[str, Any], world: World) -> dict[str, Any]:
    """Write what is missing of the teacher's folder: the model, its pictures, its rounded form."""
    folder = run / _TEACHER
    with ExitStack() as stack:
        world.keep_on_first(lambda: stack.enter_context(lock(run)))
        state = world.on_first(lambda: _copy_teacher(request, run, state))
        request = request.with_defaults(state["settings"])
        config = request.config
        if not config.data.path:
            teacher = AquariusPipeline.from_pretrained(
                folder, "dense", device=world.device, dtype=fastest_dtype(world.device)
            )
            teacher.text_encoder.warn_of_losses(request.prompts)
            drawing = TeacherSampler(teacher, request.prompts, config, folder / "pictures")
            if "pictures" not in state:
                state = state | {"pictures": world.on_first(lambda: drawing.count(world.size))}
                world.on_first(lambda: CONVERSION.write_json(run / _STATE, state))
            drawing.fill(state["pictures"], world)
            del teacher, drawing
        return state | {"data": world.on_first(lambda: _round(request, run, world.device))}


def _copy_teacher(request: Request, run: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with what the teacher's weights tell."""
    if "is_exact" in state or "pictures" in state:
        return state
    folder = run / _TEACHER
    CONVERSION.write_json(run / _STATE, state)
    try:
        if not (folder / FILE_NAME).exists():
            note(f"copying {request.name} to {folder}")
            folder.mkdir(exist_ok=True)
            request.write_teacher(folder)
        kind = state["settings"]["model"]
        file = ModelFile.read(folder / FILE_NAME)
        blueprint = replace(file.blueprint, **kind).fitted(file.tensors)
        if chosen_keys(request.config).get("model.group_size") not in (None, blueprint.group_size):
            raise DiscretaError(
                f"{request.name} is {blueprint.mode} already, and groups of {kind['group_size']} "
                "would change it; leave model.group_size out"
            )
        if max_mb := state["settings"]["conversion"].get("max_mb"):
            spare_bytes(blueprint, max_mb)
    except DiscretaError:  # leave the folder free for a corrected command
        remove(folder)
        remove(run / _STATE)
        raise
    settings = state["settings"] | {"model": kind | {"group_size": blueprint.group_size}}
    is_exact = len(blueprint.exact(file.tensors)) == len(blueprint.low_bit(blueprint.skeleton()))
    state = state | {"settings": settings, "is_exact": is_exact}
    CONVERSION.write_json(run / _STATE, state)
    return state


def _round(request: Request, run: Path, device: torch.device) -> str:
    """Write the rounded model, and return the fingerprint of the data that it was fitted to."""
    config = _student_config(request, run, run / _TEACHER)
    plan = make_plan(config, None, device, run)
    assert plan.earlier is not None
    unet = plan.earlier.file.blueprint.shell()
    unet.load_state_dict(plan.earlier.latent_weights(), assign=True)
    batches, _ = cached_batches(plan, unet, World(device), run)
    plan.text.release()
    seed_globals(config.seed, Stream.WEIGHTS)
    file = round_teacher(unet.to(device).eval(), plan.blueprint, batches, plan.config)
    pipeline = plan.encoders.described(plan.encoders.local)
    training = shareable(plan.training | {"step": 0})
    replace(file, pipeline=pipeline, training=training).write(run / _ROUNDED)
    return plan.fingerprint


def _check_data(request: Request, run: Path, before: str, device: torch.device) -> None:
    """Refuse other images than the rounding saw. Once the student trains, its run does this."""
    config = _student_config(request, run, run / _TEACHER)
    if make_plan(config, None, device, run).fingerprint != before:
        raise DiscretaError(
            f"{run}: it holds another conversion: the data at {config.data.path} has changed since "
            "it began. Nothing was changed; choose another --out"
        )


def _student_config(request: Request, run: Path, start: Path) -> Config:
    own = read_settings(ModelFile.read(run / _TEACHER / FILE_NAME).pipeline, run / _TEACHER)
    config = request.config
    if not Checkpoints(run).steps():  # or it resumes with its own
        inherited = {
            "sampling": own.sampling.model_dump(),
            "diffusion.caption_dropout": own.diffusion.caption_dropout,
        }
        config = config.with_defaults(inherited).with_defaults(_USUAL)
    return config.with_defaults({"data.path": run / _TEACHER / "pictures"}).updated(
        {
            "output_dir": run,
            "model.init_from": start,
            "teacher": {"path": run / _TEACHER, "goal": "outputs"},
        }
    )


def _within_budget(config: Config, spent: float) -> Config:
    """Leave the training what the stages before it, and the report after it, do not take."""
    if not (minutes := config.train.minutes):
        return config
    left = (1 - _SHARE_FOR_THE_REST) * minutes - spent / 60
    if left < _LEAST_SHARE * minutes:
        warn(f"drawing and rounding took {duration(spent)}, so train.minutes will be overrun")
    return config.updated({"train.minutes": max(left, _LEAST_SHARE * minutes)})


def _keep_untrained(run: Path) -> None:
    if (run / RECORD).exists():
        raise DiscretaError(
            f"{run}: its student has trained; the rounded model is {run / _ROUNDED}"
        )
    rounded = StoredModel.open(run / _ROUNDED)
    rounded.encoders.write_folder(rounded.file, run / "model")


def _clear_untrained(run: Path) -> None:
    """Make way for the training, after a conversion that left it out."""
    if not (run / RECORD).exists():
        for name in ("model", "report"):
            remove(run / name)


def _shown_prompts(request: Request, config: Config) -> list[str]:
    if config.evaluation.prompts or not request.config.data.path:
        return config.evaluation.prompts or (request.prompts[:_SHOWN] * _SHOWN)[:_SHOWN]
    splits = make_splits(config if request.takes_text else config.updated({"text.encoder": None}))
    return grid_prompts(config.evaluation, config.data, splits)[:_SHOWN]
