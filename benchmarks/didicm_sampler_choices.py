"""Sampler settings compared on the validation splits of trained runs, at their last checkpoints."""

import argparse
from pathlib import Path

import numpy as np
import torch
from harness import print_table

from discreta.didicm import Classifier
from discreta.didicm.data.preprocessing import Preprocessing, to_pixels
from discreta.didicm.data.splits import make_splits
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.prediction.inference import encode, posterior
from discreta.training.checkpoints import Checkpoints

CHOICES = [
    {},
    {"solver": "euler", "start": 1},
    *({"start": value} for value in (1, 0.7)),
    *({"spacing": value} for value in (2, 3)),
    *({"floor": value} for value in (1e-6, 1e-2, 0.1)),
    *({"steps": value} for value in (2, 4, 32)),
    *({"label_choice": value} for value in ("argmax", "sample")),
    {"queries": 4},
    {"method": "full"},
    {"method": "cl", "steps": 2},
]


def measure(run: Path) -> list[list[float]]:
    classifier = Classifier.load(run)
    classifier.network.load_state_dict(Checkpoints(run).newest_good().weights)
    data, prepare = make_splits(classifier.config).validation, Preprocessing.of(classifier.config)
    pixels = to_pixels([prepare(data.load(i), int(data.rows[i])) for i in range(len(data))])
    features = torch.cat([encode(classifier, batch) for batch in pixels.split(512)])
    rows = []
    for choice in CHOICES:
        result = posterior(classifier.with_sampler(**choice), features)
        found = Outcomes.of(result.probs.cpu().numpy(), data.labels).summary()
        rows.append([100 * found["top1"], found["nll"], found["ece"], result.nfe])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    runs = parser.parse_args().runs
    means = np.mean([measure(run) for run in runs], 0)
    names = [
        ", ".join(f"{k}={v}" for k, v in choice.items()) or "the default" for choice in CHOICES
    ]
    rows = (
        [name, f"{top1:.2f}", f"{nll:.3f}", f"{ece:.3f}", f"{nfe:.3g}"]
        for name, (top1, nll, ece, nfe) in zip(names, means, strict=True)
    )
    print_table([f"mean of {len(runs)} runs", "top-1 %", "NLL", "ECE", "queries"], rows)


if __name__ == "__main__":
    main()
