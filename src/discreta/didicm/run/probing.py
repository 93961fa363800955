"""Fitting the Bayes head on a trunk's features: all of a frozen run, or the start of another."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from discreta.console import note
from discreta.didicm.data.splits import Splits
from discreta.didicm.evaluation.audit import Audit, Evidence
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.evaluation.scoring import OUT_OF_FOLD, sampled
from discreta.didicm.prediction.calibration import class_weights
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.features import Features, cached_features
from discreta.didicm.prediction.inference import classify
from discreta.didicm.prediction.novelty import Familiar, references_among
from discreta.didicm.probe.fitting import STEPS, Probe, fit_probe
from discreta.didicm.run.task import calibration_of, likely_labels, mends_labels
from discreta.randomness import Stream
from discreta.training.checkpoints import Checkpoints
from discreta.training.logs import Log


def probed(untrained: Classifier, splits: Splits, run: Path) -> tuple[Probe, dict[str, Features]]:
    """Return the head that suits the trunk as it is, and each split's features. Audit the data."""
    config, train = untrained.config, splits.train
    size, steps = None, None
    if config.model.frozen:
        size, steps = config.train.batch_size, config.train.steps
    features = cached_features(untrained, splits.parts, size)
    probe = fit_probe(
        features["train"].values,
        torch.from_numpy(train.labels).long(),
        len(train.classes),
        np.random.default_rng([config.seed, Stream.FOLDS]),
        config.diffusion.wrong_labels if mends_labels(config) else 0,
        steps or STEPS,
    )
    mended = f"about {probe.wrong:.0%} of its labels were taken to be wrong"
    note(f"fitted the head; {mended if probe.wrong else 'its labels were taken as they are'}")
    evidence = {}
    for name, part in features.items():
        is_train = name == "train"
        logits = probe.out_of_fold if is_train else part.values @ probe.weight.T + probe.bias
        known = probe.agreement.transition if is_train and probe.wrong else None
        evidence[name] = Evidence(logits - probe.shares.log(), part.sketches, part.values, known)
    Audit.of(splits, evidence, config.data.path, cross_validated=True).write(run)
    return probe, features


def with_head(untrained: Classifier, probe: Probe) -> Classifier:
    head = {"weight": probe.weight, "bias": probe.bias}
    untrained.network.get_submodule("fc").load_state_dict(head)
    return replace(
        untrained, shares=probe.shares.numpy() if untrained.config.train.balance else None
    )


def fit_frozen(untrained: Classifier, splits: Splits, run: Path) -> None:
    """Fit the head, calibrate it on its out-of-fold predictions, and export the model."""
    config = untrained.config
    probe, features = probed(untrained, splits, run)
    classifier = with_head(untrained, probe)
    probs = sampled(classifier, probe.out_of_fold).probs
    labels = likely_labels(probe.agreement.clean, config.seed)
    weights = class_weights(labels) if config.train.balance else np.ones(len(labels))
    kept = references_among(labels, np.random.default_rng([config.seed, Stream.REFERENCES]))
    references = features["train"].values[kept]
    classifier = replace(
        classifier,
        calibration=calibration_of(config, probs, labels, probe.agreement),
        familiar=Familiar.fit(references, references, weights[kept]),
    )
    truth = splits.train.labels
    if splits.validation:
        values, truth = features["validation"].values, splits.validation.labels
        probs = classify(classifier, values.split(1024), len(values)).probs
    row = {f"val_{key}": value for key, value in Outcomes.of(probs, truth).summary().items()}
    with closing(Log(run, -1, config.train.tensorboard)) as log:
        log.append({"step": 0, "penalty": probe.penalty, "wrong_labels": probe.wrong, **row})
    head = classifier.network.get_submodule("fc")
    parts = {"model": head.state_dict(prefix="fc."), "task": {OUT_OF_FOLD: probe.out_of_fold}}
    Checkpoints(run).save(parts, {"step": 0, "data_fingerprint": splits.fingerprint()}, keep=1)
    classifier.save(run / "model")
