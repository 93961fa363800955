"""Evaluating on data that the user names, which may hold images that trained the model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from discreta.console import warn
from discreta.data.content import same_data
from discreta.data.dataset import read_labelled
from discreta.data.labelled import Labelled
from discreta.data.ranging import in_range
from discreta.data.signatures import match, sign
from discreta.data.summary import announced
from discreta.didicm.data.splits import Splits, make_splits
from discreta.didicm.evaluation.scoring import Scored, knows_its_data, out_of_fold, sampled_each
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer_each
from discreta.didicm.probe.logits import Logits, batch_rows
from discreta.errors import DiscretaError


def signatures_of(splits: Splits) -> np.ndarray:
    """Return what recognises the images that a model learns from: training, then calibration."""
    return np.concatenate([sign(part) for part in (splits.train, splits.calibration) if part])


def score_other_data(
    classifier: Classifier, run: Path | None, path: str, overrides: Sequence[str] = ()
) -> Scored:
    """Score the labelled images under `path`.

    One that the model has learned from, or a copy of one, is scored by the head of the fold that
    left it out. If the `run` has no such head, the image is left out.
    """
    keys = classifier.config.data.for_other_data(overrides)
    found = in_range(announced(read_labelled(path, keys)), keys.pixel_range).values()
    parts = [part.matched_to(classifier.classes, path).checked(keys.skip_damaged) for part in found]
    learned = _learned(classifier)
    folds = out_of_fold(classifier, run)
    scored = Scored(path, path)
    for part in parts:
        origin = np.full(len(part), -1) if learned is None else match(learned, part)
        if new := part.subset(origin < 0):
            scored.add(new, infer_each(classifier, new))
        has_fold = (origin >= 0) & (origin < (0 if folds is None else len(folds)))
        if folds is not None and has_fold.any():
            scored.add(
                part.subset(has_fold), sampled_each(classifier, _at(folds, origin[has_fold]))
            )
        scored.out_of_fold += int(has_fold.sum())
        scored.left_out += int(((origin >= 0) & ~has_fold).sum())
    if not scored.parts:
        raise DiscretaError(
            f"{path}: the model has learned from all {scored.left_out:,} of these images, or from "
            "copies of them, so they cannot measure it; give images that it has not seen"
        )
    return scored


def _at(logits: Logits, rows: np.ndarray) -> Iterator[torch.Tensor]:
    return (logits[torch.from_numpy(rows[part])] for part in batch_rows(len(rows), logits.shape[1]))


def _learned(classifier: Classifier) -> np.ndarray | None:
    """Return the model's signatures or, if it keeps none, those of its data."""
    if classifier.learned is not None:
        return classifier.learned
    if knows_its_data(classifier):
        with suppress(DiscretaError):  # the data may be gone
            splits = make_splits(classifier.config)
            if same_data(classifier.data_fingerprint, splits.fingerprint()):
                return signatures_of(splits)
    warn(
        "this model keeps no record of its training images, and their folder is gone or has "
        "changed; any of them that are among these images make the figures too good"
    )
    return None
