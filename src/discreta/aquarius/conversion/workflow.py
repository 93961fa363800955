"""A whole conversion: copy the teacher, let it draw, round it, train the student, and compare."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.comparison import REPORT_FILES, write_comparison
from discreta.aquarius.conversion.drawing import TeacherSampler
from discreta.aquarius.conversion.request import Request
from discreta.aquarius.conversion.rounding import round_teacher, spare_bytes
from discreta.aquarius.conversion.stages import Stages
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.evaluation.scoring import grid_prompts
from discreta.aquarius.lowbit import backends
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.run.plan import Plan, make_plan, resumed_config
from discreta.aquarius.run.workflow import cached_batches, fit
from discreta.aquarius.storage.frozen_encoders import read_settings
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile
from discreta.aquarius.storage.provenance import shareable
from discreta.aquarius.storage.stored import StoredModel
from discreta.config import chosen_keys
from discreta.console import duration, note, warn
from discreta.devices import fastest_dtype
from discreta.errors import DiscretaError
from discreta.files import check_replaceable, remove
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.checkpoints import Checkpoints
from discreta.training.run_folder import RECORD, lock
from discreta.training.world import World, join_world

_TEACHER = "teacher"
_ROUNDED = "teacher/rounded.safetensors"
_USUAL = {
    "train": {"steps": 1000, "batch_size": 8, "ema_decay": 0.95, "eval_every": 2000},
    "optimizer": {"name": "adamw", "lr": 2e-4, "betas": (0.9, 0.99)},
}
_SHARE_FOR_THE_REST = 0.15
_LEAST_SHARE = 0.1
_SHOWN = 8


@borrowed_generators()
def convert(request: Request, run: Path) -> None:
    start, run = time.perf_counter(), run.resolve()
    with join_world(request.config.device) as world:
        asked = request.config
        backends.choose(asked.evaluation.backend, asked.model.mode, world.device, None)  # or refuse
        stages = Stages.open(request, run, world)
        world.on_first(lambda: check_replaceable(*(run / "report" / name for name in REPORT_FILES)))
        if asked.data.path and "data" in stages.results and not (run / RECORD).exists():
            # Once the student trains, its run checks the data.
            world.on_first(lambda: stages.check_data(_plan(stages).fingerprint))
        if "seconds" not in stages.results:
            _prepare(stages)
            seconds = max(world.gather(time.perf_counter() - start))
            stages.once("seconds", lambda: seconds)
        is_asked = request.asks_for_steps or (run / RECORD).exists()
        is_done = stages.results.get("is_exact") and not is_asked
        if is_done:
            note("the source is low-bit already and is kept exactly, so nothing trains")
        config = _student_config(stages.config, run, run / _ROUNDED)
        models = {"teacher": run / _TEACHER, "rounded": run / _ROUNDED}
        if request.trains and not is_done:
            world.on_first(lambda: _clear_untrained(run))
            _, config, _ = fit(_within_budget(config, stages.results["seconds"]))
            models["student"] = run
        else:
            world.on_first(lambda: _keep_untrained(run))
        if not world.rank:
            write_comparison(run, models, _shown_prompts(request, config), config)


def _prepare(stages: Stages) -> None:
    """Write what is missing of the teacher's folder: the model, its pictures, its rounded form."""
    with ExitStack() as stack:
        stages.world.keep_on_first(lambda: stack.enter_context(lock(stages.run)))
        stages.once("is_exact", lambda: _copy_teacher(stages))
        if not stages.config.data.path:
            _draw(stages)
        stages.once("data", lambda: _round(stages))


def _copy_teacher(stages: Stages) -> bool:
    """Settle the size of groups, and return whether all the layers are low-bit already."""
    request, folder, settings = stages.request, stages.run / _TEACHER, stages.results["settings"]
    stages.save()
    try:
        if not (folder / FILE_NAME).exists():
            note(f"copying {request.name} to {folder}")
            folder.mkdir(exist_ok=True)
            request.write_teacher(folder)
        kind = settings["model"]
        file = ModelFile.read(folder / FILE_NAME)
        blueprint = replace(file.blueprint, **kind).fitted(file.tensors)
        if chosen_keys(request.config).get("model.group_size") not in (None, blueprint.group_size):
            raise DiscretaError(
                f"{request.name} is {blueprint.mode} already, and groups of {kind['group_size']} "
                "would change it; leave model.group_size out"
            )
        if max_mb := settings["conversion"].get("max_mb"):
            spare_bytes(blueprint, max_mb)
    except DiscretaError:  # leave the folder free for a corrected command
        remove(folder)
        remove(stages.path)
        raise
    kind["group_size"] = blueprint.group_size
    return len(blueprint.exact(file.tensors)) == len(blueprint.low_bit(blueprint.skeleton()))


def _draw(stages: Stages) -> None:
    world, folder, prompts = stages.world, stages.run / _TEACHER, stages.request.prompts
    teacher = AquariusPipeline.from_pretrained(
        folder, "dense", device=world.device, dtype=fastest_dtype(world.device)
    )
    teacher.text_encoder.warn_of_losses(prompts)
    sampler = TeacherSampler(teacher, prompts, stages.config, folder / "pictures")
    stages.once("pictures", lambda: sampler.count(world.size))
    sampler.fill(stages.results["pictures"], world)


def _plan(stages: Stages) -> Plan:
    """Return the plan of a run that would start from the teacher itself."""
    config = resumed_config(_student_config(stages.config, stages.run, stages.run / _TEACHER))
    return make_plan(config, None, stages.world.device, stages.run, keeps_inputs=True)


def _round(stages: Stages) -> str:
    """Write the rounded model, and return the fingerprint of the data that it was fitted to."""
    plan, run, device = _plan(stages), stages.run, stages.world.device
    assert plan.earlier is not None
    unet = plan.earlier.file.blueprint.shell()
    unet.load_state_dict(plan.earlier.latent_weights(), assign=True)
    batches, _ = cached_batches(plan, unet, World(device), run)
    plan.text.release()
    seed_globals(plan.config.seed, Stream.WEIGHTS)
    file = round_teacher(unet.to(device).eval(), plan.blueprint, batches, plan.config)
    pipeline = plan.encoders.described(plan.encoders.local)
    training = shareable(plan.training | {"step": 0})
    replace(file, pipeline=pipeline, training=training).write(run / _ROUNDED)
    return plan.fingerprint


def _student_config(config: Config, run: Path, start: Path) -> Config:
    own = read_settings(ModelFile.read(run / _TEACHER / FILE_NAME).pipeline, run / _TEACHER)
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
