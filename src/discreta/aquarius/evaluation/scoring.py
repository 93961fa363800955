"""Generating images from a pipeline, and measuring how well they follow their prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from discreta.aquarius.config import Config, DataSection, EvaluationSection
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.evaluation.judges import ClipJudge, LabelJudge, some_of
from discreta.aquarius.evaluation.metrics import frechet_distance
from discreta.aquarius.pipeline import AquariusPipeline, EncodedPrompts
from discreta.config import as_stored
from discreta.console import progress
from discreta.data.captioned import Captioned, caption_for
from discreta.data.labelled import Labelled
from discreta.errors import DiscretaError
from discreta.training.evaluating import splits_as_trained

_GRID_MOST, _GRID_CAPTIONS = 30, 8


def generate(*arguments: Any, **options: Any) -> list[Image.Image]:
    return list(generate_each(*arguments, **options))


def generate_each(
    pipeline: AquariusPipeline,
    prompts: EncodedPrompts,
    rows: Sequence[int] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    **options: Any,
) -> Iterator[Image.Image]:
    """Yield an image for each of `rows` of the prompts. Image i has the seed `seed` + i."""
    rows = list(range(len(prompts)) if rows is None else rows)
    positions = pipeline.settings.height * pipeline.settings.width // pipeline.codec.factor**2
    size = batch_size or max(1, (2**15 if pipeline.device.type == "cuda" else 2**11) // positions)
    for start in progress(range(0, len(rows), size), "generating"):
        batch = rows[start : start + size]
        seeds = [torch.Generator().manual_seed(seed + start + i) for i in range(len(batch))]
        yield from pipeline(prompts[batch], generator=seeds, **options).images


def _class_prompts(classes: Sequence[str], data: DataSection) -> list[str]:
    return [caption_for(name, data.caption_template) for name in classes]


def grid_prompts(settings: EvaluationSection, data: DataSection, splits: Splits) -> list[str]:
    if settings.prompts:
        return settings.prompts
    if splits.labelled:
        return _class_prompts(splits.labelled[0].classes[:_GRID_MOST], data)
    return [captions[0] for captions in splits.validation.captions[:_GRID_CAPTIONS]]


def prompt_agreement(
    pipeline: AquariusPipeline,
    judge: LabelJudge,
    held_out: Labelled,
    data: DataSection,
    count: int,
    **options: Any,
) -> tuple[dict[str, Any], list[Image.Image]]:
    """Generate `count` images, of each class in turn; return how they fare, and the images."""
    classes = held_out.classes
    wanted = np.arange(count) % len(classes)
    prompts = _class_prompts(classes[:count], data)
    images = generate(pipeline, pipeline.encode_prompt(prompts), wanted.tolist(), **options)
    held_out = some_of(held_out, 10_000)
    judged, features = judge(images)
    real_judged, real_features = judge([held_out.load(i) for i in range(len(held_out))])
    metrics: dict[str, Any] = {
        "count": count,
        "prompt_agreement": float((judged == wanted).mean()),
        "judge_accuracy": float((real_judged == held_out.labels).mean()),
    }
    if min(count, len(held_out)) > 1:
        metrics["frechet_distance"] = frechet_distance(features, real_features)
    unseen = np.isin(np.array(classes)[wanted], data.unseen_classes)
    if unseen.any():
        metrics["unseen_count"] = int(unseen.sum())
        metrics["unseen_prompt_agreement"] = float((judged == wanted)[unseen].mean())
    return metrics, images


def evaluate(
    pipeline: AquariusPipeline,
    data: str | None = None,
    count: int | None = None,
    clip_model: str | None = None,
    **options: Any,
) -> tuple[dict[str, Any], list[Image.Image], list[str]]:
    """Return a packed model's metrics on `data` or its own, and some images with their prompts."""
    training = pipeline.unet.file.training
    config = Config(**as_stored(Config, training.get("config", {})))
    if data:
        config = config.updated({"data.path": data, "data.unseen_classes": []})
        splits = make_splits(config).whole()
    else:
        fingerprint = training.get("data_fingerprint")
        splits = splits_as_trained(lambda: make_splits(config), fingerprint, config.data.path)
    settings = config.evaluation
    if splits.labelled and not clip_model:
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device)
        count = count or settings.count
        measured, images = prompt_agreement(
            pipeline, judge, held_out, config.data, count, **options
        )
        prompts = _class_prompts(real.classes, config.data)
    else:
        count = count or settings.clip_captions
        test = ClipTest(pipeline, splits.final, clip_model or settings.clip_model, count)
        (measured, images), prompts = test(pipeline, **options), test.captions
    metrics = {"backend": pipeline.unet.backend, "split": splits.final_name, "count": len(images)}
    shown = min(_GRID_MOST, len(images), len(prompts))
    return metrics | measured, images[:shown], prompts[:shown]


class ClipTest:
    """clip_ratio on a fixed choice of images and their first captions."""

    def __init__(self, pipeline: AquariusPipeline, data: Captioned, model: str, count: int) -> None:
        self.judge = ClipJudge(model, pipeline.device)
        shuffled = np.random.default_rng(0).permutation(len(data))
        chosen = list({data.captions[i][0]: data.rows[i] for i in shuffled}.items())[:count]
        if len(chosen) < 2:
            raise DiscretaError("clip_ratio needs two or more different captions to compare")
        self.captions = [caption for caption, _ in chosen]
        self.real = [data.images.load(int(row)) for _, row in chosen]
        self.prompts = pipeline.encode_prompt(self.captions)

    def __call__(
        self, pipeline: AquariusPipeline, **options: Any
    ) -> tuple[dict[str, Any], list[Image.Image]]:
        images = generate(pipeline, self.prompts, **options)
        return self.judge(images, self.real, self.captions), images
