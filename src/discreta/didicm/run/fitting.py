"""The three workflows that fit a classifier, and the one place where the keys choose among them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from discreta.callbacks import Callback
from discreta.didicm.config import BAYES, FROZEN, PAPER, Config
from discreta.didicm.data.splits import Splits
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.linear import label_shares
from discreta.didicm.run.frozen import fit_frozen
from discreta.didicm.run.parts import OwnLoss
from discreta.didicm.run.probing import Start
from discreta.didicm.run.task import ClassifierTask
from discreta.training.budget import fitted_to_budget
from discreta.training.loop import Trainer
from discreta.training.world import World

Unused = dict[tuple[str, ...], str]
"""Why the keys that begin so would have no effect."""

_DRAWING = ("diffusion.draws", "diffusion.label_mix", "diffusion.min_time", "diffusion.weighting")
_TRAINING = (
    *("augment.", "optimizer.", "model.label_smoothing", "model.loss", "data.calibration_share"),
    *("train.epochs", "train.minutes", "train.accumulation", "train.compile", "train.ema_decay"),
    "train.shard",
)
_NO_STEPS: Unused = {_TRAINING: "model.frozen fits the head alone, on features computed once"}
_NO_DRAWS: Unused = {(*_DRAWING, "train.early_epochs"): "the bayes head's loss needs no draws"}
_NO_PROCESS: Unused = {
    ("diffusion.process", "diffusion.order"): "neither cross-entropy nor the bayes head, as in the "
    "recipes photos and finetune, learns from noisy labels"
}
_NO_CORRECTION: Unused = {
    ("diffusion.wrong_labels",): "only DiDiCM with model.conditioning=bayes corrects labels"
}


@dataclass(frozen=True)
class Job:
    """What a workflow is given, beside the untrained model."""

    splits: Splits
    world: World
    run: Path
    loss: OwnLoss | None
    callbacks: Sequence[Callback]


@dataclass(frozen=True)
class Workflow:
    fit: Callable[[Classifier, Job], None]
    """Trains or resumes, and exports the model."""
    unused: Unused
    defaults: Mapping[str, object] = field(default_factory=dict)
    audits: bool = False
    """Whether `fit` writes the audit, from its cross-validation."""
    may_change: tuple[str, ...] = ()
    """What a folder's run may change, because it has no progress to lose."""


def workflow_of(config: Config) -> Workflow:
    model = config.model
    baseline = {} if model.objective == "didicm" else _NO_CORRECTION | _NO_PROCESS
    if model.frozen:
        unused = _NO_STEPS | _NO_DRAWS | _NO_PROCESS | baseline
        may_change = ("data.fingerprint", "diffusion.wrong_labels", "train.balance")
        return Workflow(_probe, unused, BAYES | FROZEN, audits=True, may_change=may_change)
    if model.conditioning == "bayes":
        return Workflow(_probe_and_train, _NO_DRAWS | _NO_PROCESS | baseline, BAYES, audits=True)
    defaults = PAPER if model.conditioning == "all" else {}
    return Workflow(_end_to_end, _NO_CORRECTION | baseline, defaults)


def _probe(untrained: Classifier, job: Job) -> None:
    untrained.network.to(job.world.device).eval()
    job.world.on_first(lambda: fit_frozen(untrained, job.splits, job.run, job.callbacks))


def _probe_and_train(untrained: Classifier, job: Job) -> None:
    untrained.network.to(job.world.device).eval()
    start = job.world.on_first(lambda: Start.of(untrained, job.splits, job.run))
    _train(start.applied_to(untrained), job, start.corrected)


def _end_to_end(untrained: Classifier, job: Job) -> None:
    if untrained.config.train.balance:
        shares = label_shares(job.splits.train.labels, len(untrained.classes))
        untrained = replace(untrained, shares=shares.numpy())
    _train(untrained, job, None)


def _train(untrained: Classifier, job: Job, corrected: SoftLabels | None) -> None:
    config = untrained.config
    task = ClassifierTask(untrained, job.splits, job.world, corrected, job.loss)
    if config.train.minutes:
        config = fitted_to_budget(task, config, job.world, job.run)
        untrained = replace(untrained, config=config)
        task = ClassifierTask(untrained, job.splits, job.world, corrected, job.loss)
    if config.optimizer.scale_by_ratio:
        lr = config.optimizer.lr / math.sqrt(config.data.ratio)
        config = config.updated({"optimizer.lr": lr})
    Trainer(task, config, job.world, job.run, job.callbacks).fit()
