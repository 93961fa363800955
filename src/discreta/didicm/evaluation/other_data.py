"""Evaluating on data that the user names, which may hold images that trained the model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from discreta.console import note, warn
from discreta.data.config import DataSection
from discreta.data.content import content_of, same_data
from discreta.data.copies import copies_among
from discreta.data.dataset import read_labelled
from discreta.data.images import DatasetImages
from discreta.data.labelled import Labelled
from discreta.data.ranging import in_range
from discreta.data.summary import announced
from discreta.didicm.data.splits import Splits, make_splits
from discreta.didicm.evaluation.corruption import Corruption, check_corruption, corrupted
from discreta.didicm.evaluation.scoring import Scored, knows_its_data, out_of_fold, sampled_each
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer_each
from discreta.didicm.probe.logits import Logits, batch_rows
from discreta.errors import DiscretaError


def learned_digests(splits: Splits) -> np.ndarray:
    """Return the digests of the images that a model learns from: training, then calibration."""
    return np.concatenate([splits.train.digests, splits.calibration.digests])


def score_other_data(
    classifier: Classifier,
    run: Path | None,
    data: str | Labelled,
    overrides: Sequence[str] = (),
    corruption: Corruption | None = None,
) -> Scored:
    """Score the labelled images under a path, or those of a data set.

    One that the model has learned from, or a copy of one, is scored by the head of the fold that
    left it out. If the `run` has no such head, the image is left out. Under a `corruption` it
    always is, because what the run keeps of its folds is of clean images.
    """
    corruption = corruption or {}
    check_corruption(corruption, classifier.config)
    if isinstance(data, Labelled):
        scored = Scored("data set", None, corruption=corruption)
        parts = [data.matched_to(classifier.classes, "the data set")]
    else:
        scored = Scored(data, data, corruption=corruption)
        parts = _read(data, classifier, classifier.config.data.for_other_data(overrides))
    own = _own_splits(classifier)
    learned, is_exact = _learned(classifier, own)
    folds = out_of_fold(classifier, run) if is_exact and not corruption else None
    candidates = [*(own.parts.values() if own else ()), *parts]
    originals = [part.subset(np.isin(part.digests, learned)) for part in candidates]
    is_of_dataset = classifier.data_fingerprint is None and len(learned) > 0
    for part in parts:
        digests = _digests_as_items(part) if is_of_dataset else part.digests
        origin = _origins(part, digests, learned, originals)
        if new := part.subset(origin < 0):
            scored.add(new, infer_each(corrupted(classifier, corruption), new))
        has_fold = (origin >= 0) & (origin < (0 if folds is None else len(folds)))
        if folds is not None and has_fold.any():
            logits = _batches_at(folds, origin[has_fold])
            scored.add(part.subset(has_fold), sampled_each(classifier, logits))
        scored.out_of_fold += int(has_fold.sum())
        scored.left_out += int(((origin >= 0) & ~has_fold).sum())
    if not scored.parts:
        raise DiscretaError(
            f"{scored.split}: the model has learned from all {scored.left_out:,} of these images, "
            "or from copies of them, "
            "so they cannot measure it; give images that it has not seen"
        )
    return scored


def _read(path: str, classifier: Classifier, keys: DataSection) -> list[Labelled]:
    found = in_range(announced(read_labelled(path, keys)), keys.pixel_range).values()
    for part in found:
        content_of(part.images, classifier.config.data.cache_dir)
    return [part.matched_to(classifier.classes, path).checked(keys.skip_damaged) for part in found]


def _own_splits(classifier: Classifier) -> Splits | None:
    """Return the model's data as it is now, unless it is gone."""
    if knows_its_data(classifier):
        note("reading the model's own data, to tell which images it has seen")
        with suppress(DiscretaError):
            return make_splits(classifier.config, kept=classifier.kept_in_training)
    return None


def _learned(classifier: Classifier, own: Splits | None) -> tuple[np.ndarray, bool]:
    """Return the digests of what the model has learned from, and whether they are just those."""
    if classifier.learned is not None:
        if own is None:
            note("the model's own data is not at hand, so only exact copies are recognised")
        return classifier.learned, True
    if own is None:
        warn(
            "this model keeps no record of its training images, and their folder is not at hand; "
            "any of them among these images make the figures too good"
        )
        return np.empty(0, np.uint64), False
    if same_data(classifier.data_fingerprint, own.fingerprint()):
        return learned_digests(own), True
    carved = [part for part in own.parts.values() if part.images is own.train.images]
    return np.concatenate([part.digests for part in carved]), False


@dataclass(frozen=True)
class _Items:
    data: Labelled

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return self.data.load(index), int(self.data.labels[index])


def _digests_as_items(data: Labelled) -> np.ndarray:
    """A file is known by its bytes, but a Python data set's image by its pixels."""
    return content_of(DatasetImages(_Items(data))).digests


def _origins(
    data: Labelled, digests: np.ndarray, learned: np.ndarray, originals: Sequence[Labelled]
) -> np.ndarray:
    """Return each image's place in `learned`, or that of the original that it copies, or -1."""
    digests = digests.copy()
    for known in filter(None, originals):
        if len(unknown := np.flatnonzero(~np.isin(digests, learned))):
            found = copies_among(data.subset(unknown), known)
            digests[unknown[found >= 0]] = known.digests[found[found >= 0]]
    places = {digest: place for place, digest in reversed(list(enumerate(learned.tolist())))}
    return np.array([places.get(digest, -1) for digest in digests.tolist()], int)


def _batches_at(logits: Logits, rows: np.ndarray) -> Iterator[torch.Tensor]:
    return (logits[torch.from_numpy(rows[part])] for part in batch_rows(len(rows), logits.shape[1]))
