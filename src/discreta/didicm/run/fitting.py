"""The three workflows that fit a classifier, and the one place where the keys choose among them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from discreta.didicm.config import BAYES, FROZEN, PAPER, Config
from discreta.didicm.data.splits import Splits
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.linear import label_shares
from discreta.didicm.run.probing import Start, fit_frozen
from discreta.didicm.run.task import ClassifierTask
from discreta.training.budget import fitted_to_budget
from discreta.training.loop import Trainer
from discreta.training.world import World

_DRAWING = ("diffusion.draws", "diffusion.label_mix", "diffusion.min_time", "diffusion.weighting")
_TRAINING = (
    *("augment.", "optimizer.", "model.label_smoothing", "data.calibration_share"),
    *("train.epochs", "train.minutes", "train.accumulation", "train.compile", "train.ema_decay"),
)
_NO_STEPS = {_TRAINING: "model.frozen fits the head alone, on features computed once"}
_NO_DRAWS = {(*_DRAWING, "train.early_epochs"): "the bayes head's loss needs no draws"}
_NO_CORRECTION = {
    ("diffusion.wrong_labels",): "only DiDiCM with model.conditioning=bayes corrects labels"
}


@dataclass(frozen=True)
class Workflow:
    fit: Callable[[Classifier, Splits, World, Path], None]
    """Trains or resumes, and exports the model."""
    unused: Mapping[tuple[str, ...], str]
    """Why the keys that begin so would have no effect."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    audits: bool = False
    """Whether `fit` writes the audit, from its cross-validation."""
    may_change: tuple[str, ...] = ()
    """What a folder's run may change, because it has no progress to lose."""


def workflow_of(config: Config) -> Workflow:
    model = config.model
    corrections = {} if model.objective == "didicm" else _NO_CORRECTION
    if model.frozen:
        unused = _NO_STEPS | _NO_DRAWS | corrections
        may_change = ("data.fingerprint", "diffusion.wrong_labels", "train.balance")
        return Workflow(_probe, unused, BAYES | FROZEN, audits=True, may_change=may_change)
    if model.conditioning == "bayes":
        return Workflow(_probe_and_train, _NO_DRAWS | corrections, BAYES, audits=True)
    return Workflow(_end_to_end, _NO_CORRECTION, PAPER if model.conditioning == "all" else {})


def _probe(untrained: Classifier, splits: Splits, world: World, run: Path) -> None:
    untrained.network.to(world.device).eval()
    world.on_first(lambda: fit_frozen(untrained, splits, run))


def _probe_and_train(untrained: Classifier, splits: Splits, world: World, run: Path) -> None:
    untrained.network.to(world.device).eval()
    start = world.on_first(lambda: Start.of(untrained, splits, run))
    _train(start.applied_to(untrained), splits, world, run, start.corrected)


def _end_to_end(untrained: Classifier, splits: Splits, world: World, run: Path) -> None:
    if untrained.config.train.balance:
        shares = label_shares(splits.train.labels, len(untrained.classes))
        untrained = replace(untrained, shares=shares.numpy())
    _train(untrained, splits, world, run, None)


def _train(
    untrained: Classifier, splits: Splits, world: World, run: Path, corrected: SoftLabels | None
) -> None:
    config = untrained.config
    if config.train.minutes:
        task = ClassifierTask(untrained, splits, world, corrected)
        config = fitted_to_budget(task, config, world, run)
        untrained = replace(untrained, config=config)
    if config.optimizer.scale_by_ratio:
        lr = config.optimizer.lr / math.sqrt(config.data.ratio)
        config = config.updated({"optimizer.lr": lr})
    Trainer(ClassifierTask(untrained, splits, world, corrected), config, world, run).fit()
