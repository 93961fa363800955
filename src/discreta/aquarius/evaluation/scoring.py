"""Generating images from a pipeline, and measuring how well they follow their prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from discreta.aquarius.config import DataSection, EvaluationSection
from discreta.aquarius.data.splits import Splits
from discreta.aquarius.evaluation.judges import ClipJudge, LabelJudge
from discreta.aquarius.evaluation.metrics import frechet_distance
from discreta.aquarius.pipeline.prompts import EncodedPrompts
from discreta.aquarius.pipeline.requests import seed_range
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.console import progress
from discreta.data.captioned import Captioned, caption_for
from discreta.data.labelled import Labelled
from discreta.errors import DiscretaError

GRID_MOST = 30
_GRID_CAPTIONS = 8


def generate(*arguments: Any, **options: Any) -> list[Image.Image]:
    return list(generate_each(*arguments, **options))


def generate_each(
    pipeline: AquariusPipeline,
    prompts: EncodedPrompts,
    rows: Sequence[int] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    repeats: int = 1,
    **options: Any,
) -> Iterator[Image.Image]:
    """Yield `repeats` images for each of `rows` of the prompts. Image i has the seed `seed` + i.

    It holds one batch at a time, whatever their number.
    """
    rows = range(len(prompts)) if rows is None else rows
    seeds = seed_range(seed, len(rows) * repeats)
    positions = pipeline.settings.height * pipeline.settings.width // pipeline.codec.factor**2
    size = batch_size or max(1, (2**15 if pipeline.device.type == "cuda" else 2**11) // positions)
    for start in progress(range(0, len(seeds), size), "generating"):
        numbers = range(len(seeds))[start : start + size]
        batch = prompts[[rows[number // repeats] for number in numbers]]
        generators = [torch.Generator().manual_seed(seeds[number]) for number in numbers]
        yield from pipeline(batch, generator=generators, **options).images


def class_prompts(classes: Sequence[str], data: DataSection) -> list[str]:
    return [caption_for(name, data.caption_template) for name in classes]


def grid_prompts(settings: EvaluationSection, data: DataSection, splits: Splits) -> list[str]:
    if settings.prompts:
        return settings.prompts
    if splits.labelled:
        return class_prompts(splits.labelled[0].classes[:GRID_MOST], data)
    captions = (splits.validation.captions[i][0] for i in splits.validation.shuffled())
    different = list(dict.fromkeys(captions))[:_GRID_CAPTIONS]
    return different if any(different) else [""] * _GRID_CAPTIONS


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
    prompts = class_prompts(classes[:count], data)
    images = generate(pipeline, pipeline.encode_prompt(prompts), wanted.tolist(), **options)
    held_out = held_out.some(10_000)
    judged, features = judge(images)
    real_judged, real_features = judge([held_out.load(i) for i in range(len(held_out))])
    metrics: dict[str, Any] = {
        "count": count,
        "prompt_agreement": float((judged == wanted).mean()),
        "judge_accuracy": float((real_judged == held_out.labels).mean()),
        "judge_count": len(held_out),
    }
    if min(count, len(held_out)) > 1:
        metrics["frechet_distance"] = frechet_distance(features, real_features)
    unseen = np.isin(np.array(classes)[wanted], data.unseen_classes)
    if unseen.any():
        metrics["unseen_classes"] = [
            name for name in classes[:count] if name in data.unseen_classes
        ]
        metrics["unseen_count"] = int(unseen.sum())
        metrics["unseen_prompt_agreement"] = float((judged == wanted)[unseen].mean())
    return metrics, images


class ClipTest:
    """clip_ratio on a fixed choice of images and their first captions."""

    def __init__(self, pipeline: AquariusPipeline, data: Captioned, model: str, count: int) -> None:
        self.judge = ClipJudge(model, pipeline.text_encoder.device)
        chosen = list({data.captions[i][0]: data.rows[i] for i in data.shuffled()}.items())[:count]
        if len(chosen) < 2:
            raise DiscretaError("clip_ratio needs two or more different captions to compare")
        self.captions = [caption for caption, _ in chosen]
        self.real = [data.images.load(int(row)) for _, row in chosen]
        self.prompts = pipeline.encode_prompt(self.captions)

    def score(self, images: Sequence[Image.Image]) -> dict[str, float]:
        return self.judge(images, self.real, self.captions) | {"clip_count": len(images)}

    def __call__(
        self, pipeline: AquariusPipeline, **options: Any
    ) -> tuple[dict[str, Any], list[Image.Image]]:
        images = generate(pipeline, self.prompts, **options)
        return self.score(images), images
