"""Fitting the Bayes head on a trunk's features, with which a frozen or a fine-tuned run begins."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from discreta.console import note, progress, warn
from discreta.didicm.data.splits import CROSS_VALIDATION, Splits
from discreta.didicm.evaluation.audit import Audit, reviewed
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.migrations import LABELS
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.features import cached_features
from discreta.didicm.probe.earlier_labels import earlier_labels
from discreta.didicm.probe.fitting import STEPS, Probe, fit_probe
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.logits import FoldLogits, batch_rows
from discreta.didicm.run.calibrating import corrects_labels
from discreta.errors import first_few
from discreta.randomness import Stream
from discreta.training.checkpoints import Checkpoints

_LABELS_FILE = "labels.safetensors"
_FEW_IMAGES = 2


@dataclass(frozen=True)
class Start:
    """What a run that trains the whole network takes from the fitted head."""

    shares: Tensor
    corrected: SoftLabels | None
    head: dict[str, Tensor] | None = None
    """None in a resume, whose checkpoint has the weights."""

    @classmethod
    def of(cls, untrained: Classifier, splits: Splits, run: Path) -> Self:
        """Fit the head, unless the run has begun: that keeps the labels with which it began."""
        path, has_begun = run / _LABELS_FILE, bool(Checkpoints(run).steps())
        if has_begun and path.exists():
            stored, _ = LABELS.read(path)
            shares = stored.pop("shares").clone()
            return cls(shares, SoftLabels(**stored, num_classes=len(shares)) if stored else None)
        if has_begun:
            values = cached_features(untrained, {"train": splits.train})["train"]
            start = cls(*earlier_labels(values, *_fit_arguments(untrained, splits)))
        else:
            probe, _ = probed(untrained, splits, run, None, STEPS)
            start = cls(probe.shares, probe.corrected, {"weight": probe.weight, "bias": probe.bias})
        tensors = {"shares": start.shares}
        if labels := start.corrected:
            tensors |= {"classes": labels.classes, "weights": labels.weights}
        LABELS.write(path, tensors, {})
        return start

    def applied_to(self, untrained: Classifier) -> Classifier:
        if self.head:
            untrained.network.get_submodule("fc").load_state_dict(self.head)
        return replace(
            untrained, shares=self.shares.numpy() if untrained.config.train.balance else None
        )


def _fit_arguments(
    untrained: Classifier, splits: Splits
) -> tuple[Tensor, int, np.random.Generator, float | None]:
    config, train = untrained.config, splits.train
    return (
        torch.from_numpy(train.labels).long(),
        len(train.classes),
        np.random.default_rng([config.seed, Stream.FOLDS]),
        config.diffusion.wrong_labels if corrects_labels(untrained) else 0,
    )


def probed(
    untrained: Classifier, splits: Splits, run: Path, batch_size: int | None, steps: int
) -> tuple[Probe, dict[str, Tensor]]:
    """Return the head that suits the trunk as it is, and each split's features. Audit the data."""
    features = cached_features(untrained, splits.parts, batch_size)
    config = untrained.config

    def fitted(labels: np.ndarray, earlier: Tensor | None, description: str) -> Probe:
        _, classes, generator, wrong = _fit_arguments(untrained, splits)
        with progress(None, description) as bar:
            return fit_probe(
                features["train"],
                torch.from_numpy(labels).long(),
                classes,
                generator,
                wrong,
                steps,
                splits.train.groups,
                bar.update,
                earlier,
            )

    earlier = splits.corrections.earlier_labels(splits.train)
    probe = fitted(splits.train.labels, torch.from_numpy(earlier), "fitting the head")
    effect = None
    if splits.corrections.decisions:
        as_given = np.where(earlier < 0, splits.train.labels, earlier)
        before = fitted(as_given, None, "fitting it without the corrections")
        effect = _effect(before, probe, splits, features, bool(config.train.balance))
    _announce(probe, splits.train.classes)
    reviews = {"train": probe.review}
    for name, data in splits.parts.items():
        if name != "train":
            logits = FoldLogits.of(features[name], probe.weight, probe.bias - probe.shares.log())
            reviews[name] = reviewed(logits, data, probe.sizes, splits.corrections)
    Audit.of(splits, reviews, config.data.path, cross_validated=True, effect=effect).write(run)
    return probe, features


def _effect(
    before: Probe, after: Probe, splits: Splits, features: Mapping[str, Tensor], balance: bool
) -> dict[str, Any]:
    """Judge two heads by the same images and labels: those of the final split, as corrected."""
    name = splits.final_name

    def figures(probe: Probe) -> dict[str, float]:
        logits = probe.out_of_fold
        if name != CROSS_VALIDATION:
            logits = FoldLogits.of(features[name], probe.weight, probe.bias)
        prior = probe.shares.log() if balance else 0
        outcomes = [
            Outcomes.of((logits[rows] - prior).softmax(1).numpy(), splits.final.labels[rows])
            for rows in batch_rows(*logits.shape)
        ]
        return Outcomes.join(outcomes).summary()

    return {"split": name, "before": figures(before), "after": figures(after)}


def _announce(probe: Probe, classes: list[str]) -> None:
    count = len(probe.review.suspects)
    found = f"; about {count:,} of {len(probe.out_of_fold):,} labels look wrong" if count else ""
    note(f"fitted the head{found}")
    sizes = probe.sizes.tolist()
    if few := [repr(name) for name, n in zip(classes, sizes, strict=True) if 0 < n <= _FEW_IMAGES]:
        warn(
            f"only one or two images show {first_few(few)}. Cross-validation understates how well "
            "such a class is known, and counts a lone image as a mistake. More images would help"
        )
