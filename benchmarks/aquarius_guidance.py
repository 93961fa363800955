"""A model of labelled images under each guidance, judged against its validation images."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import hardware, print_table

from discreta.aquarius import AquariusPipeline, Config
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.metrics import frechet_distance
from discreta.aquarius.evaluation.scoring import class_prompts, generate

CHOICES = ["1,0,999", "1.5,0,999", "2,0,999", "3,0,999", "3,0,800", "3,300,800", "5,300,800"]


def rows(run: Path, choices: list[str], count: int) -> Iterator[list[str]]:
    config, pipeline = Config.load(run / "config.yaml"), AquariusPipeline.from_pretrained(run)
    splits = make_splits(config)
    real, validation = splits.labelled[0], splits.validation
    judge = LabelJudge(real, pipeline.settings.height, pipeline.device)
    _, real_features = judge([validation.images.load(int(row)) for row in validation.rows])
    prompts = pipeline.encode_prompt(class_prompts(real.classes, config.data))
    wanted = np.arange(count) % len(real.classes)
    unseen = np.isin(np.array(real.classes)[wanted], config.data.unseen_classes)
    for choice in choices:
        scale, low, high = choice.split(",")
        keys = {"guidance_scale": float(scale), "guidance_interval": (int(low), int(high))}
        # These seeds are not those of the run's own report.
        judged, features = judge(generate(pipeline, prompts, wanted.tolist(), 10**6, **keys))
        distance, is_right = frechet_distance(features, real_features), judged == wanted
        on_unseen = f"{is_right[unseen].mean():.1%}" if unseen.any() else ""
        yield [scale, f"{low} to {high}", f"{distance:.1f}", f"{is_right.mean():.1%}", on_unseen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--choices", nargs="+", default=CHOICES, metavar="SCALE,LOW,HIGH")
    parser.add_argument("--count", type=int, default=450)
    options = parser.parse_args()
    print(hardware(torch.device("cpu")))
    header = ["scale", "timesteps", "Fréchet (not FID)", "prompt agreement", "on unseen classes"]
    print_table(header, rows(options.run, options.choices, options.count))


if __name__ == "__main__":
    main()
