"""Evaluating a finished model: its data found again, and every score that can be had for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL import Image

from discreta.aquarius.config import Config, EvaluationSection
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.evaluation.copying import Neighbours, find_neighbours
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.scoring import (
    GRID_MOST,
    ClipTest,
    KernelTest,
    class_prompts,
    generate,
    grid_prompts,
    prompt_agreement,
)
from discreta.aquarius.pipeline import AquariusPipeline
from discreta.console import note
from discreta.data.captioned import Captioned
from discreta.errors import DiscretaError
from discreta.training.evaluating import splits_as_trained

T = TypeVar("T")
_FEWEST_HELD_OUT = 10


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
    **options: Any,
) -> Evaluation:
    """Evaluate a packed model on `data`, or else on its own."""
    config = _stored_config(pipeline)
    if data:
        config = config.updated({"data.path": data, "data.unseen_classes": []})
        splits = make_splits(config).whole()
        own = _if_possible("nearest training images", lambda: _own_splits(pipeline))
    else:
        fingerprint = pipeline.unet.file.training.get("data_fingerprint")
        own = splits = splits_as_trained(lambda: make_splits(config), fingerprint, config.data.path)
    settings = config.evaluation
    if splits.labelled and not (clip_model or feature_model):
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device)
        measured, images = prompt_agreement(
            pipeline, judge, held_out, config.data, count or settings.count, **options
        )
        prompts = class_prompts(real.classes, config.data)
    else:
        tests = _caption_tests(pipeline, splits, settings, count, clip_model, feature_model)
        measured, images, prompts = _take(tests, pipeline, **options)
        if "kernel_distance" in measured:
            measured["kernel_distance_split"] = _reference(splits)[0]
    metrics = {"backend": pipeline.unet.backend, "split": splits.final_name, **measured}
    shown = min(GRID_MOST, len(images), len(prompts))
    neighbours = find_neighbours(images[:shown], own.train, own.final) if own else None
    return Evaluation(metrics, images[:shown], prompts[:shown], neighbours)


def own_prompts(pipeline: AquariusPipeline) -> list[str]:
    """Return the prompts of the run's sample grids, or none if they came from data that is gone."""
    config = _stored_config(pipeline)
    if config.evaluation.prompts:
        return config.evaluation.prompts
    splits = _if_possible("example prompts", lambda: _own_splits(pipeline))
    return grid_prompts(config.evaluation, config.data, splits) if splits else []


def _stored_config(pipeline: AquariusPipeline) -> Config:
    return Config.from_stored(pipeline.unet.file.training.get("config", {}))


def _own_splits(pipeline: AquariusPipeline) -> Splits:
    if pipeline.unet.file.training.get("data_fingerprint") is None:
        raise DiscretaError("this model does not know where its data is")
    return make_splits(_stored_config(pipeline))


def _if_possible(what: str, make: Callable[[], T], is_demanded: bool = False) -> T | None:
    try:
        return make()
    except DiscretaError as error:
        if is_demanded:
            raise
        note(f"no {what}: {error}")
        return None


def _reference(splits: Splits) -> tuple[str, Captioned]:
    """Return the real images for kernel_distance. A small data set holds out too few."""
    if len(splits.final) < min(_FEWEST_HELD_OUT, len(splits.train)):
        return "train", splits.train
    return splits.final_name, splits.final


def _caption_tests(
    pipeline: AquariusPipeline,
    splits: Splits,
    settings: EvaluationSection,
    count: int | None,
    clip_model: str | None,
    feature_model: str | None,
) -> list[KernelTest | ClipTest]:
    """Return the tests whose judges can be had. A judge that the user has named must be."""
    backbone, clip = feature_model or settings.feature_model, clip_model or settings.clip_model
    pairs, captions = count or settings.count, count or settings.clip_captions
    data, (_, real) = splits.final, _reference(splits)
    tests: list[KernelTest | ClipTest | None] = [
        _if_possible(
            "kernel_distance",
            lambda: KernelTest(pipeline, real, backbone, pairs),
            bool(feature_model),
        ),
        _if_possible(
            "clip_ratio", lambda: ClipTest(pipeline, data, clip, captions), bool(clip_model)
        ),
    ]
    if not any(tests):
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
