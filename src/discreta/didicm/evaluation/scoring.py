"""Evaluating a classifier on labelled images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from discreta.console import warn
from discreta.data.dataset import read_labelled
from discreta.data.labelled import Labelled
from discreta.data.ranging import in_range
from discreta.data.summary import announced
from discreta.didicm.data.splits import CROSS_VALIDATION, Splits, make_splits
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.networks.conditioning import BayesHead
from discreta.didicm.prediction.calibration import PROBABILITY_FLOOR
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.features import cached_features
from discreta.didicm.prediction.inference import Inference, classify, infer
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike, write_json
from discreta.training.checkpoints import Checkpoints
from discreta.training.evaluating import splits_as_trained

OUT_OF_FOLD = "out_of_fold"
_COVERAGES = (0.5, 0.8, 0.9, 0.95)


def evaluate_run(
    classifier: Classifier, splits: Splits, run: Path | None, report: Path | None = None
) -> dict[str, Any]:
    """Evaluate a model on the final split of its own data, with what its `run` has kept."""
    name = splits.final_name
    data, results = splits.final.matched_to(classifier.classes, f"the {name} split"), None
    if name == CROSS_VALIDATION:
        results = [sampled(classifier, _out_of_fold(run, splits))]
    elif classifier.config.model.frozen and run:
        values = cached_features(classifier, {name: data})[name].values
        results = [classify(classifier, values.split(1024), len(values))]
    audit = Audit.read(run) if report else None
    return evaluate(classifier, name, data, report=report, results=results, audit=audit)


def sampled(classifier: Classifier, logits: Tensor) -> Inference:
    """Return what the classifier's sampler makes of logits that another Bayes head gave."""
    with torch.device("meta"):
        head = BayesHead(nn.Identity(), count := logits.shape[1], count)
    head.load_state_dict(
        {"fc.weight": torch.eye(count), "fc.bias": torch.zeros(count)}, assign=True
    )
    return classify(replace(classifier, network=head), logits.split(1024), len(logits))


def _out_of_fold(run: Path | None, splits: Splits) -> Tensor:
    kept = run and Checkpoints(run).newest_good()
    if not kept or kept.progress.get("data_fingerprint") != splits.fingerprint():
        raise DiscretaError(
            "this model was fitted on all of its images, and its cross-validation is not with it; "
            "give the run's folder, or pass --data PATH"
        )
    return kept.parts["task"][OUT_OF_FOLD]


def evaluate(
    classifier: Classifier,
    split: str,
    *parts: Labelled,
    report: Path | None = None,
    results: Sequence[Inference] | None = None,
    audit: Audit | None = None,
) -> dict[str, Any]:
    """Return the metrics over all `parts`, and write them and the report to the folder `report`.

    They describe what `predict` gives, temperature included; "uncalibrated" is without it.
    `results` are the parts' probabilities, if they are known already.
    """
    results = results or [infer(classifier, part) for part in parts]
    raw = np.concatenate([result.probs for result in results])
    labels = np.concatenate([part.labels for part in parts])
    calibration, config = classifier.calibration, classifier.config
    outcomes = Outcomes.of(calibration.temper(raw), labels)
    _, accuracy = outcomes.accuracy_by_coverage()
    metrics = {
        "split": split,
        **outcomes.summary(),
        "nfe": sum(result.nfe * len(result.probs) for result in results) / len(labels),
        "nll_floor": PROBABILITY_FLOOR,
        "step": classifier.step,
        "temperature": calibration.temperature,
        "uncalibrated": Outcomes.of(raw, labels).summary(),
        "sets": None,
        "accuracy_at_coverage": {str(c): accuracy[int(c * len(labels))] for c in _COVERAGES},
        "per_class": outcomes.per_class(classifier.classes),
    }
    if calibration.has_sets:
        wanted = config.calibration
        sets = calibration.sets(raw, wanted.coverage, wanted.per_class)
        covered = np.array([y in s for y, s in zip(labels, sets, strict=True)])
        metrics["sets"] = {
            "target": wanted.coverage,
            "per_class": wanted.per_class,
            "coverage": float(covered.mean()),
            "mean_size": float(np.mean([len(members) for members in sets])),
        }
        for label, entry in enumerate(metrics["per_class"]):
            entry["coverage"] = float(covered[labels == label].mean()) if entry["count"] else None
    if report is not None:
        from discreta.didicm.evaluation.report import write_evaluation  # matplotlib takes a second

        write_evaluation(report, classifier, parts[0], outcomes, metrics, audit)
        write_json(report / "metrics.json", metrics)
        _warn_of_missed_classes(metrics)
    return metrics


def _warn_of_missed_classes(metrics: Mapping[str, Any]) -> None:
    missed = [
        repr(e["class"]) for e in metrics["per_class"] if e["count"] and e["precision"] is None
    ]
    if missed:
        warn(
            f"the model never predicts {first_few(missed)}, although there are such images "
            f"({metrics['split']}). More training images of those classes would help"
        )


def own_splits(classifier: Classifier) -> Splits:
    """Return the splits of the model's data, if the final one is sure to hold no training image."""
    config = classifier.config
    return splits_as_trained(
        lambda: make_splits(config), classifier.data_fingerprint, config.data.path
    )


def all_under(path: PathLike, classifier: Classifier) -> list[Labelled]:
    data = classifier.config.data
    parts = in_range(announced(read_labelled(path)), data.pixel_range).values()
    return [
        part.matched_to(classifier.classes, str(path)).checked(data.skip_damaged) for part in parts
    ]
