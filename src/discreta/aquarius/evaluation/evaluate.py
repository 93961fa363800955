"""Evaluating a finished model: its data found again, and every score that can be had for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from discreta.aquarius.config import Config
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.evaluation.copying import Neighbours, find_neighbours
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.metrics import FEWEST_PAIRS
from discreta.aquarius.evaluation.scoring import (
    GRID_MOST,
    ClipTest,
    KernelTest,
    class_prompts,
    generate,
    grid_prompts,
    prompt_agreement,
)
from discreta.aquarius.evaluation.seen import recorded_digests, without_seen
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.console import note
from discreta.data.content import same_data
from discreta.errors import DiscretaError
from discreta.training.evaluating import splits_as_trained

T = TypeVar("T")


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    images: list[Image.Image]
    """The first few samples."""
    prompts: list[str]
    neighbours: Neighbours | None


def evaluate(
    pipeline: AquariusPipeline,
    data: str | None = None,
    count: int | None = None,
    clip_model: str | None = None,
    feature_model: str | None = None,
    *,
    run: Path | None = None,
    overrides: Sequence[str] = (),
    **options: Any,
) -> Evaluation:
    """Evaluate a packed model on `data`, which `overrides` say how to read, or else on its own.

    `run` is the folder that the model lies in, if any.
    """
    config = _stored_config(pipeline)
    own: Splits | None
    is_held_out = True
    if data:
        config = config.model_copy(update={"data": config.data.for_other_data(overrides)})
        config = config.updated({"data.path": data, "data.unseen_classes": []})
        given = make_splits(config)
        own = _if_possible("copying check", lambda: _trained_splits(pipeline, given))
        digests = recorded_digests(run)
        is_held_out = own is not None or digests is not None
        splits = without_seen(given.whole(), own.train if own else None, digests)
    elif overrides:
        raise DiscretaError(f"'{overrides[0]}' says how to read --data, which is not given")
    else:
        fingerprint = pipeline.encoders.training.get("data_fingerprint")
        own = splits = splits_as_trained(lambda: make_splits(config), fingerprint, config.data.path)
    if splits.labelled and not (clip_model or feature_model):
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device, config.data.crop)
        measured, images = prompt_agreement(
            pipeline, judge, held_out, config.data, count or config.evaluation.count, **options
        )
        prompts = class_prompts(real.classes, config.data)
    elif tests := _caption_tests(pipeline, splits, config, count, clip_model, feature_model):
        measured, images, prompts = _take(tests, pipeline, **options)
        if "kernel_distance" in measured:
            measured["kernel_distance_split"] = splits.final_name
    else:
        prompts = grid_prompts(config.evaluation, config.data, splits)
        images = generate(pipeline, pipeline.encode_prompt(prompts), **options)
        measured = {"count": len(images)}
    metrics = {"backend": pipeline.unet.backend, "split": splits.final_name, **measured}
    metrics["held_out"] = is_held_out
    shown = min(GRID_MOST, len(images), len(prompts))
    neighbours = None
    if own:
        neighbours = find_neighbours(images[:shown], own.train, own.final, crop=config.data.crop)
        metrics |= neighbours.metrics
    return Evaluation(metrics, images[:shown], prompts[:shown], neighbours)


def own_prompts(pipeline: AquariusPipeline) -> list[str]:
    """Return the prompts of the run's sample grids, or none if they came from data that is gone."""
    config = _stored_config(pipeline)
    if config.evaluation.prompts:
        return config.evaluation.prompts
    splits = _if_possible("example prompts", lambda: _own_splits(pipeline))
    return grid_prompts(config.evaluation, config.data, splits) if splits else []


def _stored_config(pipeline: AquariusPipeline) -> Config:
    return Config.from_stored(pipeline.encoders.training.get("config", {}))


def _own_splits(pipeline: AquariusPipeline) -> Splits:
    if pipeline.encoders.training.get("data_fingerprint") is None:
        raise DiscretaError("this model does not know where its data is")
    return make_splits(_stored_config(pipeline))


def _trained_splits(pipeline: AquariusPipeline, given: Splits) -> Splits:
    """Return the splits that trained the model. They may be the `given` ones, in a new place."""
    fingerprint = pipeline.encoders.training.get("data_fingerprint")
    if same_data(fingerprint, given.fingerprint()):
        return given
    own = _own_splits(pipeline)
    if own.final_name != "test" and not same_data(fingerprint, own.fingerprint()):
        raise DiscretaError("the model's own data has changed since training")
    return own


def _if_possible(what: str, make: Callable[[], T], is_demanded: bool = False) -> T | None:
    try:
        return make()
    except DiscretaError as error:
        if is_demanded:
            raise
        note(f"no {what}: {error}")
        return None


def _caption_tests(
    pipeline: AquariusPipeline,
    splits: Splits,
    config: Config,
    count: int | None,
    clip_model: str | None,
    feature_model: str | None,
) -> list[KernelTest | ClipTest]:
    """Return the tests whose judges can be had. A judge that the user has named must be."""
    settings = config.evaluation
    backbone, clip = feature_model or settings.feature_model, clip_model or settings.clip_model
    pairs, captions = count or settings.count, count or settings.clip_captions
    data = splits.final
    tests: list[KernelTest | ClipTest | None] = [
        _if_possible(
            "kernel_distance",
            lambda: KernelTest(pipeline, data, backbone, pairs, crop=config.data.crop),
            bool(feature_model),
        ),
        _if_possible(
            "clip_ratio", lambda: ClipTest(pipeline, data, clip, captions), bool(clip_model)
        ),
    ]
    if not any(tests) and len(data) >= FEWEST_PAIRS:  # with fewer, the samples are still shown
        raise DiscretaError(
            "neither score of captioned data can be had, for the reasons above; "
            "--feature-model and --clip-model take the folder of a downloaded model"
        )
    return [test for test in tests if test]


def _take(
    tests: list[KernelTest | ClipTest], pipeline: AquariusPipeline, **options: Any
) -> tuple[dict[str, Any], list[Image.Image], list[str]]:
    """Return the scores, and some images with their captions. Tests share images if they can."""
    measured: dict[str, Any] = {}
    images: list[Image.Image] = []
    captions: list[str] = []
    for test in tests:
        count = len(test.captions)
        if captions[:count] != test.captions:
            images, captions = generate(pipeline, test.prompts, **options), test.captions
        measured |= {"count": count, **test.score(images[:count])}
    return measured, images, captions
