"""Aquarius on Fashion-MNIST, at equal training time on one thread.

`recipes` sets today's recipe against the first release's, and against full precision, on the test
images. `changes` tries one change at a time on a smaller problem, on validation images.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import fashion
import numpy as np
import torch
from harness import hardware, print_table

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.data.batches import CachedBatches
from discreta.aquarius.lowbit import quantizer
from discreta.aquarius.run.workflow import fit
from discreta.data.captioned import Captioned
from discreta.training import budget

ADAMW = {"optimizer.name": "adamw"}
NO_HEAD, UNWEIGHTED = {"model.head_channels": 0}, {"diffusion.largest_weight": 1}
FP32, DDIM = {"train.precision": "fp32"}, {"sampling": {"solver": "ddim", "steps": 20}}
RELEASE = {**ADAMW, **NO_HEAD, **UNWEIGHTED, **FP32, **DDIM, "model.channels": [64, 128]}
SMALL = {"data.path": None, "data.image_size": 16}
_usual_draw, _usual_scales = CachedBatches._draw, quantizer._codes_and_scales


def middle_timesteps(*arguments: Any) -> dict[str, torch.Tensor]:
    """Logit-normal ones, as in Stable Diffusion 3."""
    batch = _usual_draw(*arguments)
    normal = torch.special.ndtri((batch["timesteps"] + 0.5) / 1000)
    return batch | {"timesteps": (1000 * normal.sigmoid()).long()}


def least_squares(weight: torch.Tensor, mode: str, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    codes, _ = _usual_scales(weight, mode, size)
    matched = (quantizer.as_groups(weight, size) * codes).sum(1, keepdim=True)
    return codes, (matched / codes.abs().sum(1, keepdim=True).clamp_min(1)).half()


# Each change is config keys, or a patch for what Discreta does not offer.
CHANGES: dict[str, Any] = {
    "The default": {},
    "AdamW": ADAMW,
    "fp32": FP32,
    "No head": NO_HEAD,
    "No loss weight": UNWEIGHTED,
    "Middle timesteps": mock.patch.object(CachedBatches, "_draw", middle_timesteps),
    "Least-squares scales": mock.patch.object(quantizer, "_codes_and_scales", least_squares),
}


def trained(out: Path, keys: dict[str, Any], given: Any = None) -> AquariusPipeline:
    """`train.minutes` counts this process's own time here, so other work takes none of it."""
    places = {"output_dir": out, "data.cache_dir": out.parent / "cache", "train.eval_every": 10**6}
    if not (out / "model" / "unet.safetensors").exists():
        with mock.patch.object(budget, "time", SimpleNamespace(perf_counter=time.process_time)):
            fit(fashion.RECIPE.updated(places | keys), given)
    return AquariusPipeline.from_pretrained(out, "dense", dtype=torch.float32)


def recipes(options: argparse.Namespace) -> Iterator[list[Any]]:
    minutes = {"train.minutes": options.minutes or 10}
    runs = {"release": RELEASE, "ternary": minutes, "float": minutes | {"model.mode": "float"}}
    shown = []
    for name in options.only or runs:
        pipeline = trained(options.out / name, runs[name])
        distance, agreement, images = fashion.score(pipeline, "test", 1000, guidance_scale=1)
        shown.append(images[:10])
        yield [name, pipeline.unet.file.training["step"], f"{distance:.1f}", f"{agreement:.1%}"]
    test = fashion.splits()["test"]
    real = [test.load(int(np.argmax(test.labels == label))) for label in range(10)]
    fashion.write_rows(options.out / "recipes.png", [*shown, real])


def changes(options: argparse.Namespace) -> Iterator[list[Any]]:
    some = fashion.splits()["train"].subset(np.arange(6000))
    given = {"train": Captioned.from_labels(some, fashion.RECIPE.data.caption_template)}
    for name in options.only or CHANGES:
        change, results = CHANGES[name], []
        keys, patch = (change, nullcontext()) if isinstance(change, dict) else ({}, change)
        for seed in range(3):
            own = {**SMALL, **keys, "seed": seed, "train.minutes": options.minutes or 0.7}
            with patch:
                pipeline = trained(options.out / f"{name}-{seed}".replace(" ", "-"), own, given)
            distance, agreement, _ = fashion.score(pipeline, "validation", 300, guidance_scale=1)
            results.append([pipeline.unet.file.training["step"], distance, 100 * agreement])
        spreads = zip(np.mean(results, 0), np.std(results, 0, ddof=1), strict=True)
        yield [name, *(f"{mean:.0f} ± {deviation:.0f}" for mean, deviation in spreads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recipes", "changes"])
    parser.add_argument("--minutes", type=float, help="of each run; by default 10, or 0.7")
    parser.add_argument("--only", nargs="+", metavar="ROW")
    parser.add_argument("--out", type=Path, default=Path("runs/aquarius-compare"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(torch.device("cpu")))
    rows = recipes(options) if options.what == "recipes" else changes(options)
    print_table(["", "steps", "Fréchet (not FID)", "prompt agreement"], rows)


if __name__ == "__main__":
    main()
