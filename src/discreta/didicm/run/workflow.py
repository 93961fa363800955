"""A whole DiDiCM run: from a config and data to a model and its report."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from discreta.config import as_config
from discreta.console import is_main_process, note
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.didicm.config import Config
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import Splits
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.other_data import learned_digests
from discreta.didicm.evaluation.scoring import evaluate_run
from discreta.didicm.networks.backbones import architecture_of, build_network, try_out
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.fitting import workflow_of
from discreta.didicm.run.plan import Plan, make_plan
from discreta.didicm.run.warm_start import take_over
from discreta.files import PathLike
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.run_folder import RECORD, folder_of, open_run
from discreta.training.supplied import ModuleSource
from discreta.training.world import join_world

_FEW = 5000
_MOST_AUDITED = 10_000  # more training images are classified only when `audit` asks


@borrowed_generators()
def train(
    config: Config | PathLike | None = None,
    *,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    network: ModuleSource | None = None,
) -> Path:
    """Train or resume, evaluate, write the report, and return the run's folder.

    `config` may be a YAML file or the name of a recipe. The data sets, if given, take the place
    of `data.path`; their items are (image, label).
    `network` is called as `network(images, label, total_noise)` for log scores [B, K], or with
    the cross-entropy objective as `network(images)` for logits. It may be a module, of which
    a copy is trained, or a class or function that builds one.
    """
    config = as_config(Config, config)
    datasets = {"train": train_data, "validation": validation_data, "test": test_data}
    given = {k: Labelled.from_dataset(data) for k, data in datasets.items() if data is not None}
    run, splits = fit(config, given, network)
    if is_main_process():
        classifier = Classifier.load(run, config.device, network)
        if not workflow_of(classifier.config).audits and len(splits.train) <= _MOST_AUDITED:
            Audit.by_model(classifier, splits).write(run)
        evaluate_run(classifier, splits, run, report=run / "report")
    return run


@borrowed_generators()
def fit(
    config: Config, given: Mapping[str, Labelled] | None = None, network: ModuleSource | None = None
) -> tuple[Path, Splits]:
    """Train or resume, and export the model. Return the run's folder and its splits."""
    with join_world(config.device) as world:
        plan = make_plan(config, given, network)
        config, splits = plan.config, plan.splits
        model, size = _network(plan), Preprocessing.of(config).size
        try_out(model, config.model, size, is_new=not (folder_of(config) / RECORD).exists())
        if config.train.sync_batch_norm:
            model = world.synchronised(model)
        note(f"{splits}; {config.model.backbone} at {size} px, {config.model.objective}")
        _suggest_photos(config, splits)
        if not config.data.skip_damaged:
            for split in splits.parts.values():
                split.checked(skip_damaged=False)
        untrained = Classifier(
            model,
            splits.train.classes,
            config,
            data_fingerprint=None if given else plan.fingerprint,
            network_identity=plan.network.identity if plan.network else {},
            learned=_learned(plan),
        )
        details = plan.network.started_from(folder_of(config)) if plan.network else {}
        with open_run(config, world, plan.identity, plan.counts, plan.may_change, **details) as run:
            workflow_of(config).fit(untrained, splits, world, run)
    return run, splits


def _learned(plan: Plan) -> np.ndarray:
    """Return the digests of the run's images, and of those behind the weights it starts from."""
    own = learned_digests(plan.splits)
    earlier = plan.earlier
    if earlier is None or earlier.learned is None or earlier.config.model.frozen:
        return own
    return np.concatenate([own, earlier.learned])


def _suggest_photos(config: Config, splits: Splits) -> None:
    has_few_files = isinstance(splits.train.images, FileImages) and len(splits.train) < _FEW
    if has_few_files and not (
        config.model.pretrained or config.model.frozen or config.model.init_from
    ):
        folder = shlex.quote(f"output_dir={config.output_dir}-photos")
        note(
            "these are few images to train on from scratch. For photos, a pretrained backbone is "
            f"usually far better: add --config photos {folder}"
        )


def _network(plan: Plan) -> nn.Module:
    custom = plan.network.module if plan.network else None
    config, classes, earlier = plan.config, plan.splits.train.classes, plan.earlier
    seed_globals(config.seed, Stream.WEIGHTS)
    size = Preprocessing.of(config).size
    if earlier is None:
        return build_network(config.model, len(classes), size, custom)
    model = config.model.model_copy(update={"pretrained": False})
    network = build_network(model, len(classes), size, custom, architecture_of(earlier.network))
    take_over(network, config, classes, earlier)
    return network
