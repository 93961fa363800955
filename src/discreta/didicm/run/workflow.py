"""A whole DiDiCM run: from a config and data to a model and its report."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from discreta.config import as_config
from discreta.console import is_main_process, note
from discreta.data.labelled import Labelled
from discreta.didicm.config import Config
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import Splits
from discreta.didicm.evaluation.scoring import evaluate
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.task import ClassifierTask
from discreta.files import PathLike
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.budget import fitted_to_budget
from discreta.training.loop import Trainer
from discreta.training.run_folder import open_run
from discreta.training.world import join_world


@borrowed_generators()
def train(
    config: Config | PathLike | None = None,
    *,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    network: nn.Module | None = None,
) -> Path:
    """Train or resume, evaluate, write the report, and return the run's folder.

    `config` may be a YAML file or the name of a recipe. The data sets, if given, take the place
    of `data.path`; their items are (image, label).
    `network` is called as `network(images, label, total_noise)` for log scores [B, K], or with
    the cross-entropy objective as `network(images)` for logits.
    """
    config = as_config(Config, config)
    datasets = {"train": train_data, "validation": validation_data, "test": test_data}
    given = {k: Labelled.from_dataset(data) for k, data in datasets.items() if data is not None}
    run, splits = fit(config, given, network)
    if is_main_process():
        classifier = Classifier.load(run, config.device, network)
        evaluate(classifier, splits.final_name, splits.final, report=run / "report")
    return run


@borrowed_generators()
def fit(
    config: Config, given: Mapping[str, Labelled] | None = None, network: nn.Module | None = None
) -> tuple[Path, Splits]:
    """Train or resume, and export the model. Return the run's folder and its splits."""
    with join_world(config.device) as world:
        plan = make_plan(config, given, has_network=network is not None)
        config, splits = plan.config, plan.splits
        size, classes = Preprocessing.of(config).size, splits.train.classes
        seed_globals(config.seed, Stream.WEIGHTS)
        model = build_network(config.model, len(classes), size, network)
        if config.train.sync_batch_norm:
            model = world.synchronised(model)
        note(f"{splits}; {config.model.backbone} at {size} px, {config.model.objective}")
        if not config.data.skip_damaged:
            for split in filter(None, vars(splits).values()):
                split.checked(skip_damaged=False)
        untrained = Classifier(
            model, classes, config, data_fingerprint=None if given else plan.fingerprint
        )
        with open_run(config, world, plan.identity, plan.counts) as run:
            if config.train.minutes:
                task = ClassifierTask(untrained, splits, world)
                config = fitted_to_budget(task, config, world, run)
                untrained = replace(untrained, config=config)
            if config.optimizer.scale_by_ratio:
                lr = config.optimizer.lr / math.sqrt(config.data.ratio)
                config = config.updated({"optimizer.lr": lr})
            Trainer(ClassifierTask(untrained, splits, world), config, world, run).fit()
    return run, splits
