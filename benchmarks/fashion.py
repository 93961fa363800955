"""Fashion-MNIST for Aquarius's benchmarks: one fixed judge, and the real images to compare."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from discreta.aquarius import AquariusPipeline, Config
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.metrics import frechet_distance
from discreta.aquarius.evaluation.scoring import class_prompts, generate

RECIPE = Config.load("fashion_mnist")


@cache
def splits() -> dict[str, Any]:
    """The validation images are a tenth of the training ones, which the judge has not seen."""
    found = make_splits(RECIPE)
    real, test = found.labelled
    validation, real = real.divide(0.1, [0])
    return {"train": real, "validation": validation, "test": test}


@cache
def judge(side: int) -> LabelJudge:
    """It is kept under `runs/`, so that every benchmark has the very same one."""
    kept = Path("runs", f"fashion-judge-{side}.pt")
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        torch.save(LabelJudge(splits()["train"], side, torch.device("cpu")), kept)
    return torch.load(kept, weights_only=False)


@cache
def real_features(split: str, side: int) -> np.ndarray:
    images = splits()[split]
    return judge(side)([images.load(i) for i in range(len(images))])[1]


def score(
    pipeline: AquariusPipeline, split: str, count: int, **options: Any
) -> tuple[float, float, list[Image.Image]]:
    """Return the Fréchet distance and the prompt agreement of `count` samples, and the samples."""
    side, classes = pipeline.settings.height, splits()["train"].classes
    wanted, prompts = np.arange(count) % len(classes), class_prompts(classes, RECIPE.data)
    images = generate(pipeline, pipeline.encode_prompt(prompts), wanted.tolist(), **options)
    judged, features = judge(side)(images)
    distance = frechet_distance(features, real_features(split, side))
    return distance, float((judged == wanted).mean()), images


def write_rows(path: Path, rows: list[list[Image.Image]], times: int = 4) -> None:
    sheet = Image.fromarray(np.concatenate([np.concatenate(row, 1) for row in rows]))
    sheet.resize((times * sheet.width, times * sheet.height), Image.Resampling.NEAREST).save(path)
