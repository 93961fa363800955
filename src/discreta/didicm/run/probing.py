"""Fitting the Bayes head on a trunk's features: all of a frozen run, or the start of another."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from discreta.console import note, progress, warn
from discreta.didicm.data.splits import Splits
from discreta.didicm.evaluation.audit import Audit, reviewed
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.evaluation.scoring import sampled
from discreta.didicm.migrations import FOLDS, LABELS
from discreta.didicm.prediction.calibration import Calibration, class_weights
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.features import cached_features
from discreta.didicm.prediction.novelty import NoveltyDetector, references_among
from discreta.didicm.probe.earlier_labels import earlier_labels
from discreta.didicm.probe.fitting import STEPS, Probe, first_copies, fit_probe
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.logits import FoldLogits, Logits, batch_rows
from discreta.didicm.run.calibrating import CAUTION, corrects_labels, likely_labels, temperature_of
from discreta.errors import first_few
from discreta.files import remove
from discreta.randomness import Stream
from discreta.training.checkpoints import Checkpoints
from discreta.training.logs import Log
from discreta.training.run_folder import FIT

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
    with progress(None, "fitting the head") as bar:
        probe = fit_probe(
            features["train"],
            *_fit_arguments(untrained, splits),
            steps=steps,
            groups=splits.train.groups,
            tick=bar.update,
        )
    _announce(probe, splits.train.classes)
    reviews = {"train": probe.review}
    for name, data in splits.parts.items():
        if name != "train":
            logits = FoldLogits.of(features[name], probe.weight, probe.bias - probe.shares.log())
            reviews[name] = reviewed(logits, data, probe.sizes)
    Audit.of(splits, reviews, untrained.config.data.path, cross_validated=True).write(run)
    return probe, features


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


def fit_frozen(untrained: Classifier, splits: Splits, run: Path) -> None:
    """Fit the head, calibrate it on its out-of-fold predictions, and export the model."""
    config, train = untrained.config, splits.train
    probe, features = probed(
        untrained, splits, run, config.train.batch_size, config.train.steps or STEPS
    )
    head = {"weight": probe.weight, "bias": probe.bias}
    classifier = Start(probe.shares, probe.corrected, head).applied_to(untrained)
    logits, given = probe.out_of_fold, probe.review.given
    labels, cautious = (
        np.where(
            probe.doubted, likely_labels(logits, given, probe.mistakes, config.seed, trust), given
        )
        for trust in (1, CAUTION)
    )
    judged = probe.judged.nonzero().flatten().numpy()
    temperature = temperature_of(
        config,
        lambda rows: sampled(classifier, logits[torch.from_numpy(rows)]).probs,
        labels,
        judged,
        len(train.classes),
    )
    outcomes, true = _scored(classifier, logits, train.labels, cautious, "calibrating")
    classifier = replace(
        classifier,
        calibration=Calibration.of(temperature, true[judged], cautious[judged], len(train.classes)),
        novelty_detector=_novelty_detector(
            classifier, features["train"], labels, first_copies(given, train.groups)
        ),
    )
    if validation := splits.validation:
        held = FoldLogits.of(features["validation"], probe.weight, probe.bias)
        outcomes, _ = _scored(classifier, held, validation.labels, validation.labels, "validating")
    row = {f"val_{key}": value for key, value in outcomes.summary().items()}
    row["wrong_labels"] = probe.review.estimate / len(train)
    with closing(Log(run, -1, config)) as log:
        log.append({"step": 0, **({"penalty": probe.penalty} if probe.penalty else {}), **row})
    FOLDS.write(run / FIT, vars(logits), {"data_fingerprint": splits.fingerprint()})
    remove(Checkpoints(run).path(0))  # where an earlier release kept the folds
    classifier.save(run / "model")


def _scored(
    classifier: Classifier, logits: Logits, given: np.ndarray, likely: np.ndarray, description: str
) -> tuple[Outcomes, np.ndarray]:
    """Return the outcomes by the `given` labels, and the probability of each `likely` one."""
    outcomes, true = [], []
    for rows in progress(batch_rows(*logits.shape), description):
        probs = sampled(classifier, logits[rows]).probs
        outcomes.append(Outcomes.of(probs, given[rows]))
        true.append(probs[np.arange(len(probs)), likely[rows]])
    return Outcomes.join(outcomes), np.concatenate(true)


def _novelty_detector(
    classifier: Classifier, features: Tensor, labels: np.ndarray, originals: Tensor
) -> NoveltyDetector:
    """Copies are no references: each would find its twin, and so make new images look strange."""
    config, labels = classifier.config, labels[originals.numpy()]
    kept = references_among(labels, np.random.default_rng([config.seed, Stream.REFERENCES]))
    references = features[originals][kept]
    weights = class_weights(labels)[kept] if config.train.balance else None
    return NoveltyDetector.fit(references, references, weights)
