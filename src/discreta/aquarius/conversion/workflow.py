"""A whole conversion: let the teacher draw, round it, train the student, and compare."""

import gc
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from torch import nn

from discreta.aquarius.config import Config
from discreta.aquarius.conversion.as_aquarius import AsAquarius
from discreta.aquarius.conversion.as_pipeline import AsPipeline
from discreta.aquarius.conversion.comparison import (
    REPORT_FILES,
    draw_stages,
    nearer_stage,
    write_comparison,
)
from discreta.aquarius.conversion.drawing import TeacherSampler
from discreta.aquarius.conversion.fragile import spare_bytes
from discreta.aquarius.conversion.paging import own_denoiser
from discreta.aquarius.conversion.request import Request
from discreta.aquarius.conversion.room import warn_of_memory
from discreta.aquarius.conversion.rounding import round_teacher
from discreta.aquarius.conversion.stages import Stages
from discreta.aquarius.conversion.target import (
    BLOCKS,
    CALLS,
    ROUNDED,
    TEACHER,
    USUAL_TRAINING,
    Target,
)
from discreta.aquarius.lowbit import backends
from discreta.aquarius.storage.model_file import FILE_NAME
from discreta.aquarius.storage.stored import PASSED_OVER
from discreta.config import chosen_keys
from discreta.console import duration, note, warn
from discreta.errors import DiscretaError
from discreta.files import check_replaceable, remove
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.logs import read_rows
from discreta.training.run_folder import RECORD, lock
from discreta.training.world import join_world

_SHARE_FOR_THE_REST = 0.15
_LEAST_SHARE = 0.1
_LARGE = 200_000_000  # weights


@borrowed_generators()
def convert(request: Request, run: Path) -> None:
    start, run = time.perf_counter(), run.resolve()
    with join_world(request.config.device) as world:
        asked = request.config
        backends.choose(asked.evaluation.backend, asked.model.mode, world.device, None)  # or refuse
        stages = Stages.open(request, run, world)
        is_ours = request.fits_aquarius or (run / TEACHER / FILE_NAME).exists()
        target = AsAquarius(stages) if is_ours else AsPipeline(stages)
        world.on_first(lambda: check_replaceable(*(run / "report" / name for name in REPORT_FILES)))
        target.check()
        if "seconds" not in stages.results:
            _prepare(target)
            seconds = max(world.gather(time.perf_counter() - start))
            stages.once("seconds", lambda: seconds)
        has_trained = (run / RECORD).exists()
        is_done = stages.results.get("is_exact") and not (request.asks_for_steps or has_trained)
        if is_done:
            note("the source is low-bit already and is kept exactly, so nothing trains")
        trains = request.trains and not is_done
        if trains:
            target.train(_within_budget(stages.config, stages.results["seconds"]))
        elif has_trained:
            raise DiscretaError(
                f"{run}: its student has trained; the rounded model is {run / ROUNDED}"
            )
        else:
            world.on_first(partial(target.write_untrained, {}))
        if not world.rank:
            _finish(target, trains)


def _finish(target: Target, has_trained: bool) -> None:
    """A short training can undo some of a good rounding, so the nearer of the two is the result."""
    chooses = has_trained and not target.stages.results.get("keeps_student")
    drawn = draw_stages(target, has_trained, chooses)
    kept = nearer_stage(drawn) if chooses else list(drawn)[-1]
    if has_trained and kept == "rounded":
        target.write_untrained({PASSED_OVER: read_rows(target.run)[-1]["step"]})
    write_comparison(target, drawn, kept)


def _prepare(target: Target) -> None:
    """Write what is missing of the teacher's folder: its pictures and calls, its rounded form."""
    stages = target.stages
    with ExitStack() as stack:
        stages.world.keep_on_first(lambda: stack.enter_context(lock(stages.run)))
        try:
            stages.once("is_exact", lambda: _settle_groups(target))
            if not (stages.config.data.path or stages.results.keys() & {"drawn", "data"}):
                _draw(target)
        except DiscretaError:
            if "pictures" not in stages.results:  # leave the folder free for a corrected command
                stages.world.on_first(lambda: _clear(stages))
            raise
        stages.once("data", lambda: _round(target))
        for name in [BLOCKS] if target.trains_on_calls else [BLOCKS, CALLS]:
            stages.world.on_first(partial(remove, stages.run / name))


def _clear(stages: Stages) -> None:
    remove(stages.run / TEACHER)
    remove(stages.path)


def _settle_groups(target: Target) -> bool:
    """Settle the size of groups, and return whether all the layers are low-bit already."""
    stages, request = target.stages, target.stages.request
    stages.save()
    blueprint, weights = target.teacher_weights()
    blueprint = blueprint.fitted(weights)
    if chosen_keys(request.config).get("model.group_size") not in (None, blueprint.group_size):
        raise DiscretaError(
            f"{request.name} is {blueprint.mode} already, and groups of "
            f"{stages.kind['group_size']} would change it; leave model.group_size out"
        )
    if max_mb := stages.config.conversion.max_mb:
        spare_bytes(blueprint, max_mb)
    stages.kind["group_size"] = blueprint.group_size
    skeleton = blueprint.skeleton()
    is_exact = len(blueprint.exact(weights)) == len(blueprint.low_bit(skeleton))
    if request.trains and (request.asks_for_steps or not is_exact):
        config = stages.config.with_defaults(USUAL_TRAINING)
        warn_of_memory(_weight_count(skeleton), config, stages.world)
    return is_exact


def _draw(target: Target) -> None:
    """The pipeline is loaded for this stage alone, so its text encoders are freed after it."""
    stages = target.stages
    sampler = TeacherSampler(
        target.open("teacher"),
        stages.request.prompts,
        stages.config.with_defaults(USUAL_TRAINING),
        stages.run,
        stages.world,
        target.trains_on_calls,
    )
    stages.once("batch", sampler.batch_size)
    stages.once("pictures", lambda: sampler.count(stages.results["batch"]))
    stages.once("calibration", lambda: sampler.calibration(stages.results["pictures"]))
    sampler.fill(stages.results["pictures"], stages.results["batch"])
    stages.once("drawn", lambda: True)


def _round(target: Target) -> str | None:
    """Write the rounded model, and return the fingerprint of any images that it was fitted to."""
    gc.collect()  # a pipeline's parts refer to each other
    stages, config, device = target.stages, target.stages.config, target.stages.world.device
    blueprint, weights = target.teacher_weights()
    denoiser = own_denoiser(blueprint, weights, target.dtype, device, stages.run)
    del weights
    calls = target.calibration(denoiser)
    seed_globals(config.seed, Stream.WEIGHTS)
    saves_memory = config.model.gradient_checkpointing or _weight_count(denoiser) > _LARGE
    if saves_memory and getattr(denoiser, "_supports_gradient_checkpointing", False):
        denoiser.enable_gradient_checkpointing()  # for the scan's backward passes
    if "calibration" in stages.results:
        config = config.updated({"conversion.calibration": stages.results["calibration"]})
    folder, weigh = stages.run / BLOCKS, target.weigh()
    file = round_teacher(denoiser, blueprint, calls, config, folder, weigh, target.further_roles)
    return target.write_rounded(file)


def _weight_count(denoiser: nn.Module) -> int:
    return sum(parameter.numel() for parameter in denoiser.parameters())


def _within_budget(config: Config, spent: float) -> Config:
    """Leave the training what the stages before it, and the report after it, do not take."""
    if not (minutes := config.train.minutes):
        return config
    left = (1 - _SHARE_FOR_THE_REST) * minutes - spent / 60
    if left < _LEAST_SHARE * minutes:
        warn(f"drawing and rounding took {duration(spent)}, so train.minutes will be overrun")
    return config.updated({"train.minutes": max(left, _LEAST_SHARE * minutes)})
