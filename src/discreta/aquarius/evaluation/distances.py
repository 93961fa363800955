"""How far samples are from held-out images as a whole, in a pretrained model's features.

Papers take these over tens of thousands of images, so only their features are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from discreta.aquarius.evaluation.copying import as_trained
from discreta.aquarius.evaluation.metrics import FEWEST_PAIRS
from discreta.aquarius.evaluation.scoring import generate
from discreta.aquarius.pipeline.requests import seed_range
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.console import progress
from discreta.data.captioned import Captioned
from discreta.errors import DiscretaError

_AT_ONCE = 256


class Judge(Protocol):
    def __call__(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return features [N, D]."""

    def distances(self, generated: np.ndarray, real: np.ndarray) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Comparison:
    """A judge, and how many samples it compares with how many real images."""

    judge: Judge
    count: int
    real_count: int


def check_enough(figure: str, data: Captioned, count: int) -> None:
    if (most := min(len(data), count)) < FEWEST_PAIRS:
        raise DiscretaError(
            f"{figure} needs {FEWEST_PAIRS} or more images, and has {most}"
            + "; give --data images that did not train the model" * (len(data) < FEWEST_PAIRS)
        )


def sample_captions(data: Captioned, count: int) -> list[str]:
    """Return each image's first caption, in a fixed order that starts again at its end."""
    return [data.captions[index][0] for index in np.resize(data.shuffled(), count)]


def compare(
    comparisons: Sequence[Comparison],
    pipeline: AquariusPipeline,
    data: Captioned,
    crop: bool,
    keep: int,
    seed: int = 0,
    **options: Any,
) -> tuple[dict[str, Any], list[Image.Image]]:
    """Return the judges' distances, and the first `keep` samples. Each is drawn only once."""
    judges = [each.judge for each in comparisons]
    counts = [each.count for each in comparisons]
    captions = sample_captions(data, max(counts))
    seeds = seed_range(seed, len(captions))
    pipeline.text_encoder.check_captions(captions)
    rows = data.rows[data.shuffled()]
    # Detail that is finer than the model's pixels would count against it.
    size = pipeline.settings.width, pipeline.settings.height
    kept: list[Image.Image] = []

    def draw(part: slice) -> list[Image.Image]:
        prompts = pipeline.encode_prompt(captions[part], warn_of_losses=False)
        images = generate(pipeline, prompts, seed=seeds[part.start], **options)
        kept.extend(images[: keep - len(kept)])
        return images

    def load(part: slice) -> list[Image.Image]:
        return [as_trained(data.images.load(int(row)), size, crop) for row in rows[part]]

    real = _features(judges, [each.real_count for each in comparisons], load, "real images")
    generated = _features(judges, counts, draw, "samples")
    measured: dict[str, Any] = {"count": len(captions)}
    for judge, ours, theirs in zip(judges, generated, real, strict=True):
        measured |= judge.distances(ours, theirs)
    return measured, kept


def _features(
    judges: Sequence[Judge],
    counts: Sequence[int],
    images_of: Callable[[slice], list[Image.Image]],
    noun: str,
) -> list[np.ndarray]:
    """Return each judge's features of the first images, as many as its count."""
    found: list[list[np.ndarray]] = [[] for _ in judges]
    with progress(None, f"judging {noun}", total=max(counts)) as bar:
        for start in range(0, max(counts), _AT_ONCE):
            images = images_of(slice(start, min(start + _AT_ONCE, max(counts))))
            for judge, count, parts in zip(judges, counts, found, strict=True):
                if start < count:
                    parts.append(judge(images[: count - start]))
            bar.update(len(images))
    return [np.concatenate(parts) for parts in found]
