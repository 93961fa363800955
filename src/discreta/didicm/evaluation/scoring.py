"""Evaluating a classifier on labelled images, a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from discreta.console import progress, warn
from discreta.data.content import same_data
from discreta.data.labelled import Labelled
from discreta.didicm.data.splits import CROSS_VALIDATION, Splits, make_splits
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.corruption import Corruption, check_corruption, corrupted
from discreta.didicm.evaluation.metrics import Outcomes, paired
from discreta.didicm.migrations import FOLDS
from discreta.didicm.networks.conditioning import BayesHead
from discreta.didicm.prediction.calibration import PROBABILITY_FLOOR
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.features import cached_features
from discreta.didicm.prediction.inference import Inference, classify, classify_each, infer_each
from discreta.didicm.probe.logits import FoldLogits, Logits, batch_rows, batches
from discreta.errors import DiscretaError, first_few
from discreta.files import write_json
from discreta.report import public_name
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.evaluating import splits_as_trained
from discreta.training.run_folder import FIT

_COVERAGES = (0.5, 0.8, 0.9, 0.95)


@dataclass
class Scored:
    """Labelled images, with probabilities that are computed as they are read, and only once."""

    split: str
    """The name of a split of the model's own data, or the `path` of other data."""
    path: str | None
    parts: list[Labelled] = field(default_factory=list)
    results: list[Iterable[Inference]] = field(default_factory=list)
    out_of_fold: int = 0
    """How many trained the model, and were scored by a head that was fitted without them."""
    left_out: int = 0
    """How many trained the model, and are not among the `parts`."""
    corruption: Corruption = field(default_factory=dict)

    def add(self, part: Labelled, results: Iterable[Inference]) -> None:
        self.parts.append(part)
        self.results.append(results)

    @property
    def is_a_measure(self) -> bool:
        """Cross-validation says nothing if every class has one image, and copies of that."""
        return self.split != CROSS_VALIDATION or any(
            len(np.unique(part.groups)) > len(np.unique(part.labels)) for part in self.parts
        )


def evaluate_run(
    classifier: Classifier,
    splits: Splits,
    run: Path | None,
    report: Path | None = None,
    corruption: Corruption | None = None,
) -> dict[str, Any]:
    """Evaluate a model on the final split of its own data, with what its `run` has kept."""
    corruption = corruption or {}
    check_corruption(corruption, classifier.config, splits)
    name = splits.final_name
    data = splits.final.matched_to(classifier.classes, f"the {name} split")
    scored = Scored(name, classifier.config.data.path, corruption=corruption)
    if name == CROSS_VALIDATION:
        if (logits := out_of_fold(classifier, run)) is None:
            raise DiscretaError(
                "this model was fitted on all of its images, and its cross-validation is not with "
                "it; give the run's folder, or pass --data PATH with new images"
            )
        scored.add(data, sampled_each(classifier, batches(logits)))
        scored.out_of_fold = len(data)
    elif classifier.config.model.frozen and run and not corruption:
        values = cached_features(classifier, {name: data})[name]
        rows = batch_rows(len(values), len(classifier.classes))
        scored.add(data, classify_each(classifier, (values[part] for part in rows)))
    else:
        scored.add(data, infer_each(corrupted(classifier, corruption), data))
    return evaluate(classifier, scored, report, Audit.read(run) if report else None)


def out_of_fold(classifier: Classifier, run: Path | None) -> Logits | None:
    """Return the training images' out-of-fold logits, if the `run` has this model's."""
    if run is None:
        return None
    if (run / FIT).exists():
        tensors, facts = FOLDS.read(run / FIT)
    elif classifier.config.model.frozen and (path := Checkpoints(run).path(0)).exists():
        earlier = Checkpoint.read(path)  # where an earlier release kept them
        tensors, facts = earlier.parts["task"], earlier.progress
    else:
        return None
    own = classifier.data_fingerprint  # a model of a Python data set has none
    if own is not None and not same_data(facts.get("data_fingerprint"), own):
        return None
    return tensors["out_of_fold"] if "out_of_fold" in tensors else FoldLogits(**tensors)


def sampled(classifier: Classifier, logits: Tensor) -> Inference:
    """Return what the classifier's sampler makes of logits that another Bayes head gave."""
    return classify(_on_logits(classifier), batches(logits), len(logits))


def sampled_each(classifier: Classifier, logits: Iterable[Tensor]) -> Iterator[Inference]:
    return classify_each(_on_logits(classifier), logits)


def _on_logits(classifier: Classifier) -> Classifier:
    """Return the classifier with a head whose features are its logits."""
    with torch.device("meta"):
        head = BayesHead(nn.Identity(), 1, 1)
    head.add_module("fc", nn.Identity())
    head.place = nn.Parameter(torch.empty(0))  # a model is on the device of its parameters
    return replace(classifier, network=head)


def evaluate(
    classifier: Classifier, scored: Scored, report: Path | None = None, audit: Audit | None = None
) -> dict[str, Any]:
    """Return the metrics, and write them and the report to the folder `report`.

    They describe what `predict` gives, temperature included; "uncalibrated" is without it.
    """
    labels = np.concatenate([part.labels for part in scored.parts])
    calibration = classifier.calibration
    wanted = classifier.config.calibration
    tempered = []
    raw = []
    covered = []
    queries = 0.0
    members_in_all = 0
    with progress(None, "scoring", total=len(labels)) as bar:
        for result, own in paired(chain.from_iterable(scored.results), labels):
            raw.append(Outcomes.of(result.probs, own))
            tempered.append(Outcomes.of(calibration.temper(result.probs), own))
            queries += result.nfe * len(own)
            if calibration.has_sets:
                members = calibration.members(result.probs, wanted.coverage, wanted.per_class)
                covered.append(members[np.arange(len(own)), own])
                members_in_all += int(np.count_nonzero(members))
            bar.update(len(own))
    outcomes = Outcomes.join(tempered)
    _, accuracy = outcomes.accuracy_by_coverage()
    metrics = {
        "split": scored.split,
        **({"corruption": dict(scored.corruption)} if scored.corruption else {}),
        "measured": scored.is_a_measure,
        **outcomes.summary(),
        "out_of_fold": scored.out_of_fold,
        "left_out": scored.left_out,
        "nfe": queries / len(labels),
        "nll_floor": PROBABILITY_FLOOR,
        "step": classifier.step,
        "temperature": calibration.temperature,
        "uncalibrated": Outcomes.join(raw).summary(),
        "sets": None,
        "accuracy_at_coverage": {str(c): accuracy[int(c * len(labels))] for c in _COVERAGES},
        "per_class": outcomes.per_class(classifier.classes),
    }
    if calibration.has_sets:
        hits = np.bincount(labels, np.concatenate(covered), len(classifier.classes))
        metrics["sets"] = {
            "target": wanted.coverage,
            "per_class": wanted.per_class,
            "coverage": float(hits.sum() / len(labels)),
            "mean_size": float(members_in_all / len(labels)),
        }
        for entry, hit in zip(metrics["per_class"], hits.tolist(), strict=True):
            entry["coverage"] = hit / entry["count"] if entry["count"] else None
    if report is not None:
        from discreta.didicm.evaluation.report import write_evaluation  # matplotlib takes a second

        is_path = scored.split == scored.path
        public = metrics | {"split": public_name(scored.split)} if is_path else metrics
        shown = corrupted(classifier, scored.corruption)
        write_evaluation(report, shown, scored.path, scored.parts, outcomes, public, audit)
        write_json(report / "metrics.json", public)
        _warn_of_missed_classes(metrics)
    return metrics


def _warn_of_missed_classes(metrics: Mapping[str, Any]) -> None:
    missed = [
        repr(e["class"]) for e in metrics["per_class"] if e["count"] and e["precision"] is None
    ]
    if missed and metrics["measured"] and "corruption" not in metrics:
        warn(
            f"the model never predicts {first_few(missed)}, although there are such images "
            f"({metrics['split']}). More training images of those classes would help"
        )


def knows_its_data(classifier: Classifier) -> bool:
    """A model file holds only its data's name. The path is in its run's record."""
    path = classifier.config.data.path
    return classifier.data_fingerprint is not None and (not path or Path(path).is_absolute())


def own_splits(classifier: Classifier) -> Splits:
    """Return the splits of the model's data, if the final one is sure to hold no training image."""
    config = classifier.config
    fingerprint = classifier.data_fingerprint if knows_its_data(classifier) else None
    kept = classifier.kept_in_training
    return splits_as_trained(lambda: make_splits(config, kept=kept), fingerprint, config.data.path)
