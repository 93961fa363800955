"""DiDiCM, and its cross-entropy baseline, as a task for the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.data.labelled import Labelled
from discreta.didicm.data.batches import LabelledBatches
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import Splits
from discreta.didicm.diffusion.loss import estimate_loss
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.prediction.calibration import Calibration
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer
from discreta.training.task import Batch, Row, Task
from discreta.training.world import World


class ClassifierTask(Task):
    best_by = "val_top1"

    def __init__(self, untrained: Classifier, splits: Splits, world: World) -> None:
        self.classifier, self.config = untrained, untrained.config
        self.splits, self.world = splits, world
        self.model = untrained.network
        self.preprocessing = Preprocessing.of(config := self.config)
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
        config, labels, count = self.config, batch["labels"], len(self.classifier.classes)
        images = self.preprocessing.normalize(batch["pixels"])
        p0 = (labels[:, None] == torch.arange(count, device=labels.device)).float()
        p0 = torch.lerp(p0.flip(0), p0, batch["own_share"])
        if smoothing := config.model.label_smoothing:
            p0 = (1 - smoothing) * p0 + smoothing / count
        if config.model.objective == "cross_entropy":
            return F.cross_entropy(model(images).float(), p0)
        return estimate_loss(
            lambda label, total_noise: model(images, label, total_noise),
            p0,
            batch["uniform"],
            config.diffusion.noise,
            self.label_mix,
            weight_by_rate=config.diffusion.weighting == "rate",
            min_time=config.diffusion.min_time,
        ).mean()

    def evaluate(self, model: nn.Module, step: int, history: Sequence[Row]) -> Row:
        mine = self.splits.validation.subset(self.world.share(len(self.splits.validation)))
        probs = infer(replace(self.classifier, network=model), mine).probs
        outcomes = Outcomes.join(self.world.gather(Outcomes.of(probs, mine.labels)))
        return {f"val_{key}": value for key, value in outcomes.summary().items()}

    def export(self, model: nn.Module, folder: Path, step: int) -> None:
        trained = replace(self.classifier, network=model, step=step)
        calibrated(trained, self.splits.calibration).save(folder)


def calibrated(classifier: Classifier, data: Labelled) -> Classifier:
    probs, wanted = infer(classifier, data).probs, classifier.config.calibration.temperature
    return replace(classifier, calibration=Calibration.fit(probs, data.labels, wanted))
