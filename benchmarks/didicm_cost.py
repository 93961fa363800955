"""The cost of DiDiCM on DiDiRN-50's layout with 1,000 classes, against the same-stem baseline."""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from harness import hardware, interleaved, print_table

from discreta.data.images import ArrayImages
from discreta.data.labelled import Labelled
from discreta.devices import autocast, autocast_dtype, resolve_device
from discreta.didicm import Classifier, Config
from discreta.didicm.config import HEAD_DROPOUT, PAPER
from discreta.didicm.data.splits import Splits
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.prediction.inference import encode, posterior
from discreta.didicm.run.task import ClassifierTask
from discreta.training.world import World

MODELS = {
    "cross-entropy": {"model.objective": "cross_entropy"},
    "default, 8 CP steps": {"model.dropout": HEAD_DROPOUT, "train.early_epochs": 0},
    "the paper's, 8 CP steps": {"model.conditioning": "all", **PAPER},
}


def calls(keys: dict, side: int, size: int, device: torch.device) -> tuple[Callable, Callable]:
    """Return functions that classify one batch, and that take one training step on it."""
    base = {"model.backbone": "didirn50", "data.image_size": side, "train.batch_size": size}
    config, classes = Config().updated({**base, **keys}), [str(i) for i in range(1000)]
    network = build_network(config.model, 1000, side).to(device)
    pixels = np.random.default_rng(0).integers(256, size=(size, side, side, 3), dtype=np.uint8)
    data = Labelled.of(ArrayImages(pixels), np.arange(size), classes)
    classifier = Classifier(network, classes, config)
    task = ClassifierTask(classifier, Splits(data, data, data, None), World(device))
    task.before_step(0)
    batch = {k: v.to(device) for k, v in task.batches.load(0, np.arange(size), slice(None)).items()}
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)

    def classify() -> None:
        network.eval()
        posterior(classifier, encode(classifier, batch["pixels"]))

    def step() -> None:
        with autocast(device, autocast_dtype(device)):
            loss = task.loss(network.train(), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return classify, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--image-size", type=int, default=224)
    options = parser.parse_args()
    device = resolve_device(options.device)
    size, rounds = (128, 10) if device.type == "cuda" else (2, 3)
    print(f"{hardware(device)}; batches of {size} at {options.image_size} px")
    pairs = {name: calls(keys, options.image_size, size, device) for name, keys in MODELS.items()}
    columns = [interleaved({name: pair[i] for name, pair in pairs.items()}, rounds) for i in (0, 1)]
    rows = (
        [name, *(f"{t[name] * 1e3:,.0f} ({t[name] / t['cross-entropy']:.2f}x)" for t in columns)]
        for name in MODELS
    )
    print_table(["", "classifying, ms", "a training step, ms"], rows)


if __name__ == "__main__":
    main()
