"""Evaluating a classifier on labelled images."""

from pathlib import Path
from typing import Any

import numpy as np

from discreta.data.dataset import read_labelled
from discreta.data.labelled import Labelled
from discreta.data.ranging import in_range
from discreta.data.summary import announced
from discreta.didicm.data.splits import make_splits
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.prediction.calibration import PROBABILITY_FLOOR
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer
from discreta.files import PathLike, write_json
from discreta.training.evaluating import splits_as_trained

_COVERAGES = (0.5, 0.8, 0.9, 0.95)


def evaluate(
    classifier: Classifier, split: str, *parts: Labelled, report: Path | None = None
) -> dict[str, Any]:
    """Return the metrics over all `parts`, and write them and the report to the folder `report`.

    They describe what `predict` gives, temperature included; "uncalibrated" is without it.
    """
    results = [infer(classifier, part) for part in parts]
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
        sets = calibration.sets(raw, config.calibration.coverage)
        metrics["sets"] = {
            "target": config.calibration.coverage,
            "coverage": float(np.mean([y in s for y, s in zip(labels, sets, strict=True)])),
            "mean_size": float(np.mean([len(members) for members in sets])),
        }
    if report is not None:
        from discreta.didicm.evaluation.report import write_evaluation  # matplotlib takes a second

        write_evaluation(report, classifier, parts[0], outcomes, metrics)
        write_json(report / "metrics.json", metrics)
    return metrics


def held_out(classifier: Classifier) -> tuple[str, Labelled]:
    """Return the name and images of the run's test split, or of its validation split."""
    config, fingerprint = classifier.config, classifier.data_fingerprint
    splits = splits_as_trained(lambda: make_splits(config), fingerprint, config.data.path)
    name = splits.final_name
    return name, splits.final.matched_to(classifier.classes, f"the {name} split")


def all_under(path: PathLike, classifier: Classifier) -> list[Labelled]:
    data = classifier.config.data
    parts = in_range(announced(read_labelled(path)), data.pixel_range).values()
    return [
        part.matched_to(classifier.classes, str(path)).checked(data.skip_damaged) for part in parts
    ]
