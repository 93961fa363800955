"""A whole DiDiCM run: from a config and data to a model and its report."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from discreta.console import is_main_process, note
from discreta.data.images import typical_side
from discreta.data.labelled import Labelled
from discreta.didicm.config import CUSTOM, DEMO, HEAD_DROPOUT, PAPER, Config
from discreta.didicm.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from discreta.didicm.data.splits import Splits, make_splits
from discreta.didicm.evaluation.scoring import evaluate
from discreta.didicm.networks.backbones import build_network, timm_settings
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.task import ClassifierTask
from discreta.training.loading import seed_globals
from discreta.training.loop import Trainer
from discreta.training.run_folder import open_run, with_paths
from discreta.training.world import join_world


def train(
    config: Config | None = None,
    *,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    network: nn.Module | None = None,
) -> Path:
    """Train or resume, evaluate, write the report, and return the run's folder.

    The data sets, if given, take the place of `data.path`; their items are (image, label).
    `network` is called as `network(images, label, total_noise)` for log scores [B, K], or with
    the cross-entropy objective as `network(images)` for logits.
    """
    datasets = {"train": train_data, "validation": validation_data, "test": test_data}
    given = {k: Labelled.from_dataset(data) for k, data in datasets.items() if data is not None}
    run, splits = fit(config or Config(), given, network)
    if is_main_process():
        classifier = Classifier.load(run, (config or Config()).device, network)
        evaluate(classifier, splits.final_name, splits.final, report=run / "report")
    return run


def fit(
    config: Config, given: Mapping[str, Labelled] | None = None, network: nn.Module | None = None
) -> tuple[Path, Splits]:
    """Train or resume, and export the model. Return the run's folder and its splits."""
    with join_world(config.device) as world:
        if network is not None:
            config = config.updated({"model.backbone": CUSTOM}).with_defaults(
                {"diffusion.draws": 1}
            )
        stock = timm_settings(config.model.backbone)
        config = with_paths(config, "didicm", config.data.path, bool(given))
        splits = make_splits(config, given)
        config = _with_defaults(config, splits, stock, demo=not (given or config.data.path))
        size, classes = Preprocessing(config).size, splits.train.classes
        seed_globals(config.seed, 0)
        model = build_network(config.model, len(classes), size, network)
        note(f"{splits}; {config.model.backbone} at {size} px, {config.model.objective}")
        if not config.data.skip_damaged:
            for split in filter(None, vars(splits).values()):
                split.checked(skip_damaged=False)
        fingerprint = splits.fingerprint()
        identity = {
            "data": {"fingerprint": fingerprint, "image_size": size},
            "diffusion": {"schedule": config.diffusion.schedule},
            **config.model_dump(include={"model", "degrade"}),
        }
        untrained = Classifier(
            model, classes, config, data_fingerprint=None if given else fingerprint
        )
        with open_run(config, world, identity) as run:
            if config.optimizer.scale_by_ratio:
                lr = config.optimizer.lr / math.sqrt(config.data.ratio)
                config = config.updated({"optimizer.lr": lr})
            Trainer(ClassifierTask(untrained, splits, world), config, world, run).fit()
    return run, splits


def _with_defaults(config: Config, splits: Splits, stock: Any, demo: bool) -> Config:
    """Fill in the keys whose defaults depend on the data or the model."""
    if demo:
        config = config.with_defaults(DEMO)
    if config.model.conditioning == "all":
        config = config.with_defaults(PAPER)
    data, model, train = config.data, config.model, splits.train
    values: dict[str, Any] = {
        "data.mean": data.mean or (stock.mean if stock else IMAGENET_MEAN),
        "data.std": data.std or (stock.std if stock else IMAGENET_STD),
    }
    if model.dropout is None:
        has_head = model.objective == "didicm" and model.conditioning == "head"
        values["model.dropout"] = HEAD_DROPOUT if has_head and model.backbone != CUSTOM else 0
    if data.image_size is None:
        # Pretrained weights expect a few positions to be left after their stride of 32.
        least, most = (64, stock.input_size[-1]) if stock and model.pretrained else (16, 64)
        values["data.image_size"] = min(most, max(least, typical_side(train.images, train.rows)))
    if config.train.steps is None and config.train.epochs is None:
        values["train.steps"] = min(3000, max(200, 60 * len(train) // config.train.batch_size))
    return config.updated(values)
