"""A whole DiDiCM run: from a config and data to a model and its report."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from discreta.callbacks import Callback
from discreta.config import Overrides, as_config
from discreta.console import is_main_process, note
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.didicm.config import Config
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import Splits
from discreta.didicm.diffusion.loss import LogitLoss, ScoreLoss
from discreta.didicm.diffusion.uniform import UNIFORM
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.other_data import learned_digests
from discreta.didicm.evaluation.scoring import evaluate_run
from discreta.didicm.networks.backbones import architecture_of, build_network, try_out
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.fitting import Job, workflow_of
from discreta.didicm.run.parts import OwnLoss, Parts, ProcessSource
from discreta.didicm.run.plan import Plan, make_plan
from discreta.didicm.run.warm_start import take_over, warn_of_seen_images
from discreta.files import PathLike
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.finished_run import Run, checked, finished
from discreta.training.run_folder import RECORD, folder_of, open_run
from discreta.training.supplied import ModuleSource
from discreta.training.world import join_world

_RESULTS = (
    *("audit.json", "fit.safetensors", "labels.safetensors"),
    *("model/classifier.safetensors", "report/trajectories.png"),
)
_FEW = 5000
_MOST_AUDITED = 10_000  # more training images are classified only when `audit` asks


@borrowed_generators()
def train(
    config: Config | PathLike | None = None,
    *,
    overrides: Overrides | None = None,
    callbacks: Iterable[Callback] = (),
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    network: ModuleSource | None = None,
    backbone: ModuleSource | None = None,
    loss: ScoreLoss | LogitLoss | None = None,
    process: ProcessSource | None = None,
) -> Run:
    """Train or resume, evaluate, write the report, and return the run's folder.

    `config` may be a YAML file or the name of a recipe, and `overrides` a mapping of dotted keys
    or a list of "key=value". The data sets, if given, take the place of `data.path`; their items
    are (image, label).

    `backbone(images)` gives features [B, D] to the stock head. `network(images, label,
    total_noise)` gives log scores [B, K], or with cross-entropy `network(images)` gives logits.
    Either is a module, of which a copy is trained, or a class or function that builds one.

    `loss(log_score, noised)` gives a loss for each draw. With cross-entropy or the bayes head it
    is called as `loss(logits, p0)`. `process` is a rate matrix, whose entry [i, j] is the rate
    from class j to class i, or a function that makes one from the classes' names.
    """
    config = as_config(Config, config, overrides)
    callbacks = checked(callbacks)
    datasets = {"train": train_data, "validation": validation_data, "test": test_data}
    given = {k: Labelled.from_dataset(data) for k, data in datasets.items() if data is not None}
    run, splits = fit(config, given, Parts(network, backbone, loss, process), callbacks)
    if is_main_process():
        classifier = Classifier.load(run, config.device, network, backbone=backbone)
        if not workflow_of(classifier.config).audits and len(splits.train) <= _MOST_AUDITED:
            Audit.by_model(classifier, splits).write(run)
        evaluate_run(classifier, splits, run, report=run / "report")
    return finished(run, callbacks)


@borrowed_generators()
def fit(
    config: Config,
    given: Mapping[str, Labelled] | None = None,
    parts: Parts | None = None,
    callbacks: Sequence[Callback] = (),
) -> tuple[Path, Splits]:
    """Train or resume, and export the model. Return the run's folder and its splits."""
    parts = parts or Parts()
    with join_world(config.device) as world:
        plan = make_plan(config, given, parts)
        config, splits = plan.config, plan.splits
        model = _network(plan)
        size = Preprocessing.of(config).size
        try_out(model, config.model, size, is_new=not (folder_of(config) / RECORD).exists())
        if config.train.sync_batch_norm:
            model = world.synchronised(model)
        note(f"{splits}; {config.model.backbone} at {size} px, {config.model.objective}")
        if plan.earlier:
            warn_of_seen_images(plan.earlier, splits)
        elif not plan.module:
            _suggest_photos(config, splits)
        if not config.data.skip_damaged:
            for split in splits.parts.values():
                split.checked(skip_damaged=False)
        untrained = Classifier(
            model,
            splits.train.classes,
            config,
            data_fingerprint=None if given else plan.fingerprint,
            network_identity=plan.module.identity if plan.module else {},
            learned=_learned(plan),
            learned_sizes=(len(splits.train), len(splits.calibration)),
            process=plan.process or UNIFORM,
        )
        details = plan.module.started_from(folder_of(config)) if plan.module else {}
        loss = None if parts.loss is None else OwnLoss.on(world.device, parts.loss)
        with open_run(
            config, world, plan.identity, plan.counts, plan.may_change, results=_RESULTS, **details
        ) as run:
            workflow_of(config).fit(untrained, Job(splits, world, run, loss, callbacks))
    return run, splits


def _learned(plan: Plan) -> np.ndarray:
    """Return the digests of the run's images, and of those behind the weights it starts from."""
    own = learned_digests(plan.splits)
    earlier = plan.earlier.trained_on if plan.earlier else None
    return own if earlier is None else np.concatenate([own, earlier])


def _suggest_photos(config: Config, splits: Splits) -> None:
    has_few_files = isinstance(splits.train.images, FileImages) and len(splits.train) < _FEW
    if has_few_files and not (config.model.pretrained or config.model.frozen):
        folder = shlex.quote(f"output_dir={config.output_dir}-photos")
        note(
            "these are few images to train on from scratch. For photos, a pretrained backbone is "
            f"usually far better: add --config photos {folder}"
        )


def _network(plan: Plan) -> nn.Module:
    custom = plan.module.module if plan.module else None
    config, classes, earlier = plan.config, plan.splits.train.classes, plan.earlier
    seed_globals(config.seed, Stream.WEIGHTS)
    size = Preprocessing.of(config).size
    if earlier is None:
        return build_network(config.model, len(classes), size, custom)
    model = config.model.model_copy(update={"pretrained": False})
    network = build_network(model, len(classes), size, custom, architecture_of(earlier.network))
    take_over(network, config, classes, earlier)
    return network
