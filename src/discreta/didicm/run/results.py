"""What a finished run has found, as values for a program or a notebook."""

import os
from contextlib import suppress
from typing import Any

import torch

from discreta.console import warn
from discreta.data.content import same_data
from discreta.data.labelled import Labelled
from discreta.didicm.config import Config
from discreta.didicm.data.splits import make_splits
from discreta.didicm.evaluation import scoring
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.other_data import score_other_data
from discreta.didicm.prediction.classifier import Classifier
from discreta.errors import DiscretaError
from discreta.files import PathLike
from discreta.randomness import borrowed_generators
from discreta.training.run_folder import enclosing_run, read_record
from discreta.training.supplied import ModuleSource


@borrowed_generators()
def audit(
    run: PathLike,
    *,
    device: str | torch.device = "auto",
    network: ModuleSource | None = None,
    backbone: ModuleSource | None = None,
) -> Audit:
    """Return what `discreta didicm audit` prints: the `suspects`, `estimate` and `duplicates`."""
    folder = enclosing_run(run)
    if folder and (stored := Audit.read(folder)):
        config = Config.from_stored(read_record(folder)["config"])
        with suppress(DiscretaError):  # the audit can still be read where the data is gone
            is_continued = config.model.init_from is not None
            kept = Classifier.load(folder, "cpu").kept_in_training if is_continued else None
            if config.data.path and not same_data(
                stored.fingerprint, make_splits(config, kept=kept).fingerprint()
            ):
                warn("the data has changed since this audit; training again makes a new one")
        return stored
    classifier = Classifier.load(run, device, network, backbone=backbone)
    if not scoring.knows_its_data(classifier):
        raise DiscretaError(f"{run}: this model does not know where its data is")
    splits = make_splits(classifier.config, kept=classifier.kept_in_training)
    if splits.train.classes != classifier.classes:
        raise DiscretaError(f"{classifier.config.data.path} has other classes now; train again")
    return Audit.by_model(classifier, splits)


@borrowed_generators()
def evaluate(
    run: PathLike,
    data: Any = None,
    *,
    device: str | torch.device = "auto",
    network: ModuleSource | None = None,
    backbone: ModuleSource | None = None,
) -> dict[str, Any]:
    """Return the metrics that `discreta didicm eval --json` prints. Nothing is written.

    `data` is a path, or a data set of (image, label). By default it is the run's final split.
    A model of your own `network` or `backbone` needs it again.
    """
    classifier = Classifier.load(run, device, network, backbone=backbone)
    folder = enclosing_run(run)
    if data is None:
        return scoring.evaluate_run(classifier, scoring.own_splits(classifier), folder)
    source = os.fspath(data) if isinstance(data, str | os.PathLike) else Labelled.from_dataset(data)
    return scoring.evaluate(classifier, score_other_data(classifier, folder, source))
