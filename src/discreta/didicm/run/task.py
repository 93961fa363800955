"""DiDiCM, and its cross-entropy baseline, as a task for the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.data.labelled import Labelled
from discreta.didicm.config import Config
from discreta.didicm.data.batches import LabelledBatches
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import Splits
from discreta.didicm.diffusion.loss import estimate_loss
from discreta.didicm.evaluation.metrics import Outcomes, paired
from discreta.didicm.networks.conditioning import BayesHead, PooledHead
from discreta.didicm.prediction.calibration import class_weights
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import encoded, infer_each
from discreta.didicm.prediction.novelty import NoveltyDetector, references_among
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.run.calibrating import calibrated
from discreta.didicm.run.parts import OwnLoss
from discreta.randomness import Stream
from discreta.training.task import Batch, Row, Task
from discreta.training.world import World


class ClassifierTask(Task):
    def __init__(
        self,
        untrained: Classifier,
        splits: Splits,
        world: World,
        corrected: SoftLabels | None = None,
        loss: OwnLoss | None = None,
    ) -> None:
        """`corrected` labels are learned in place of the given ones."""
        self.corrected = corrected
        self.own_loss = loss
        self.best_by = best_by(untrained.config)
        self.classifier = untrained
        self.config = config = untrained.config
        self.splits = splits
        self.world = world
        self.model = untrained.network
        self.preprocessing = Preprocessing.of(config)
        self.batches = LabelledBatches(
            splits.train,
            self.preprocessing,
            config.augment,
            config.train.batch_size,
            config.diffusion.draws,
            config.seed,
        )
        self.export_best = self.config.train.export == "best"
        self.label_mix = self.config.diffusion.label_mix

    def before_step(self, step: int) -> None:
        """Noise in the gradient slows learning at first, and later holds back memorising."""
        config = self.config
        early = step < config.train.early_epochs * self.batches.order.steps_per_epoch
        self.label_mix = config.diffusion.label_mix if early else 0
        if config.model.dropout:
            layer = cast(nn.Dropout, self.model.dropout)
            layer.p = 0 if early else config.model.dropout

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        config = self.config
        labels = batch["labels"]
        count = len(self.classifier.classes)
        images = self.preprocessing.normalize(batch["pixels"])
        p0 = (labels[:, None] == torch.arange(count, device=labels.device)).float()
        if self.corrected is not None:
            p0 = self.corrected[batch["indices"].cpu()].to(labels.device)
        p0 = torch.lerp(p0.flip(0), p0, batch["own_share"])
        if smoothing := config.model.label_smoothing:
            p0 = (1 - smoothing) * p0 + smoothing / count
        # Over all times and noisy labels, the Bayes head's score entropy comes to this too.
        if config.model.objective == "cross_entropy" or isinstance(self.model, BayesHead):
            logits = model(images).float()
            return (
                self.own_loss(logits, p0).mean() if self.own_loss else F.cross_entropy(logits, p0)
            )
        return estimate_loss(
            lambda label, total_noise: model(images, label, total_noise),
            p0,
            batch["uniform"],
            config.diffusion.noise,
            self.label_mix,
            weight_by_rate=config.diffusion.weighting == "rate",
            min_time=config.diffusion.min_time,
            process=self.classifier.process,
            loss=self.own_loss,
        ).mean()

    def evaluate(self, model: nn.Module, step: int, history: Sequence[Row]) -> Row:
        mine = self.splits.validation.subset(self.world.share(len(self.splits.validation)))
        results = infer_each(replace(self.classifier, network=model), mine)
        own = [Outcomes.of(result.probs, labels) for result, labels in paired(results, mine.labels)]
        outcomes = Outcomes.join([part for parts in self.world.gather(own) for part in parts])
        return {f"val_{key}": value for key, value in outcomes.summary().items()}

    def export(self, model: nn.Module, folder: Path, step: int) -> None:
        trained = replace(self.classifier, network=model, step=step)
        trained = calibrated(trained, self.splits.calibration)
        with_novelty_detector(trained, self.splits).save(folder)


def best_by(config: Config) -> str:
    return "val_balanced_top1" if config.train.balance else "val_top1"


def with_novelty_detector(classifier: Classifier, splits: Splits) -> Classifier:
    """Return the model with the features of training images, if it pools any."""
    if not isinstance(classifier.network, PooledHead):
        return classifier
    generator = np.random.default_rng([classifier.config.seed, Stream.REFERENCES])

    def features(data: Labelled) -> tuple[Tensor, np.ndarray]:
        data = data.subset(references_among(data.labels, generator))
        return torch.cat([values.cpu() for _, values in encoded(classifier, data)]), data.labels

    trained, trained_labels = features(splits.train)
    unseen, labels = zip(
        *map(features, filter(None, (splits.validation, splits.calibration))), strict=True
    )
    weights = class_weights(np.concatenate(labels)) if classifier.config.train.balance else None
    detector = NoveltyDetector.fit(trained, trained_labels, torch.cat(unseen), weights)
    return replace(classifier, novelty_detector=detector)
