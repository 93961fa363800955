"""The frozen probe: a run that fits its head in one go, and has no steps or checkpoints."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from discreta.callbacks import Callback
from discreta.config import flatten
from discreta.console import note, progress
from discreta.data.content import same_data
from discreta.didicm.config import PLACES, Config
from discreta.didicm.data.splits import Splits
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.evaluation.scoring import out_of_fold, sampled
from discreta.didicm.migrations import CLASSIFIER, FOLDS
from discreta.didicm.prediction.calibration import Calibration, class_weights
from discreta.didicm.prediction.classifier import FILE_NAME, Classifier
from discreta.didicm.prediction.novelty import NoveltyDetector, references_among
from discreta.didicm.probe.fitting import STEPS, first_copies
from discreta.didicm.probe.logits import FoldLogits, Logits, batch_rows
from discreta.didicm.run.calibrating import CAUTION, likely_labels, temperature_of
from discreta.didicm.run.probing import Start, probed
from discreta.errors import DiscretaError
from discreta.files import remove
from discreta.randomness import Stream
from discreta.tensor_file import checksum
from discreta.training.checkpoints import Checkpoints
from discreta.training.logs import Log
from discreta.training.run_folder import FIT

_WITHOUT_BEARING = {*PLACES, "device", "train.workers", "train.tensorboard"}


def fit_frozen(
    untrained: Classifier, splits: Splits, run: Path, callbacks: Sequence[Callback]
) -> None:
    """Keep the run's model if nothing has changed since it was fitted, or else fit a new one."""
    if _is_current(untrained, splits, run):
        note(f"the data and the keys are as before, so {run} keeps its model")
        Log(run, 0, untrained.config, callbacks).close()
    else:
        _fit(untrained, splits, run, callbacks)


def _is_current(untrained: Classifier, splits: Splits, run: Path) -> bool:
    try:
        weights, stored = CLASSIFIER.read(run / "model" / FILE_NAME)
        has_folds = out_of_fold(untrained, run) is not None
        facts = FOLDS.peek(run / FIT) if (run / FIT).exists() else {}
    except DiscretaError:  # missing or damaged
        return False
    fitted_on = stored["data_fingerprint"]
    had = dict(flatten(Config.from_stored(stored["run"]).model_dump()))
    keys = flatten(untrained.config.model_dump())
    trunk = untrained.network.get_submodule("trunk").state_dict(prefix="trunk.")
    return (
        has_folds
        and (fitted_on is None or same_data(fitted_on, splits.fingerprint()))
        and facts.get("audited") in (None, _audited(splits))
        and facts.get("corrections") == _corrections(untrained.config)
        and all(had[key] == value for key, value in keys if key not in _WITHOUT_BEARING)
        and checksum(trunk) == checksum({name: weights[name] for name in trunk.keys() & weights})
    )


def _audited(splits: Splits) -> list[str]:
    """The audit also covers the test split, and names the files."""
    return [part.fingerprint() for part in splits.parts.values()]


def _corrections(config: Config) -> str | None:
    """A label that is confirmed changes no split, and yet changes the fit."""
    path = config.data.corrections
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path else None


def _fit(untrained: Classifier, splits: Splits, run: Path, callbacks: Sequence[Callback]) -> None:
    """Fit the head, calibrate it on its out-of-fold predictions, and export the model."""
    config = untrained.config
    train = splits.train
    probe, features = probed(
        untrained, splits, run, config.train.batch_size, config.train.steps or STEPS
    )
    head = {"weight": probe.weight, "bias": probe.bias}
    classifier = Start(probe.shares, probe.corrected, head).applied_to(untrained)
    logits = probe.out_of_fold
    given = probe.review.given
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
    with closing(Log(run, -1, config, callbacks)) as log:
        log.append({"step": 0, **({"penalty": probe.penalty} if probe.penalty else {}), **row})
    facts = {"audited": _audited(splits), "corrections": _corrections(config)}
    FOLDS.write(run / FIT, vars(logits), {"data_fingerprint": splits.fingerprint(), **facts})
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
    config = classifier.config
    labels = labels[originals.numpy()]
    kept = references_among(labels, np.random.default_rng([config.seed, Stream.REFERENCES]))
    references = features[originals][kept]
    weights = class_weights(labels)[kept] if config.train.balance else None
    return NoveltyDetector.fit(references, labels[kept], references, weights)
