"""Fitting the temperature and the sets to held-out images, whose labels may be wrong."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from discreta.data.labelled import Labelled
from discreta.didicm.config import Config
from discreta.didicm.diffusion.forward import draw_labels
from discreta.didicm.diffusion.wrong_labels import Mistakes
from discreta.didicm.networks.conditioning import BayesHead
from discreta.didicm.prediction.calibration import PROBABILITY_FLOOR, Calibration, fit_temperature
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer
from discreta.didicm.probe.agreement import Sample
from discreta.didicm.probe.fitting import first_copies
from discreta.didicm.probe.linear import label_shares
from discreta.didicm.probe.logits import Logits, batch_rows, enough_rows
from discreta.didicm.probe.review import LEAST_IMAGES
from discreta.randomness import Stream

CAUTION = 0.8
"""A model that corrects its own labels flatters itself, so the sets trust it only so far."""


def corrects_labels(classifier: Classifier) -> bool:
    config = classifier.config
    is_didicm = isinstance(classifier.network, BayesHead) and config.model.objective == "didicm"
    return is_didicm and config.diffusion.wrong_labels != 0


def calibrated(classifier: Classifier, data: Labelled) -> Classifier:
    config = classifier.config
    given = torch.from_numpy(data.labels).long()
    originals = first_copies(given, data.groups)
    probs = infer(classifier, data).probs
    labels = cautious = data.labels
    if data and corrects_labels(classifier):  # these labels may be as wrong as the training labels
        shares = label_shares(data.labels, len(data.classes))
        logits = torch.from_numpy(probs).clamp_min(PROBABILITY_FLOOR).log()
        logits -= 0 if config.train.balance else shares.log()
        found = Sample.of(logits, given, shares, originals).likeliest()
        labels, cautious = (
            likely_labels(found.calibrated(logits), given, found.mistakes, config.seed, trust)
            for trust in (1, CAUTION)
        )
    rows = originals.nonzero().flatten().numpy()
    temperature = temperature_of(config, probs.__getitem__, labels, rows, len(data.classes))
    true = probs[rows, cautious[rows]]
    calibration = Calibration.of(temperature, true, cautious[rows], len(data.classes))
    return replace(classifier, calibration=calibration)


def temperature_of(
    config: Config,
    probs: Callable[[np.ndarray], np.ndarray],
    labels: np.ndarray,
    rows: np.ndarray,
    num_classes: int,
) -> float:
    """Return the temperature for the images `rows`. `probs` gives those of any of them."""
    if not config.calibration.temperature or not len(rows):
        return 1.0
    # The luck of an image or two must not count as much as a whole class.
    sizes = np.bincount(labels[rows]).clip(LEAST_IMAGES)
    rows = rows[enough_rows(len(rows), num_classes)]
    weights = 1 / sizes[labels[rows]] if config.train.balance else None
    return fit_temperature(probs(rows), labels[rows], weights)


def likely_labels(
    logits: Logits, given: Tensor, mistakes: Mistakes, seed: int, trust: float
) -> np.ndarray:
    """Draw each image's true class. The likeliest would make the model look too good."""
    if not mistakes:
        return given.numpy()
    generator = np.random.default_rng([seed, Stream.LIKELY_LABELS])
    uniform = torch.from_numpy(generator.random((len(given), 1), np.float32))
    drawn = [
        draw_labels(mistakes.clean_given(trust * logits[rows], given[rows]), uniform[rows])
        for rows in batch_rows(*logits.shape)
    ]
    return torch.cat(drawn).flatten().numpy()
