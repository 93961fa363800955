"""What a config comes to: its splits, and the value of every key that follows from them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from discreta.config import flatten
from discreta.console import warn
from discreta.data.images import typical_side
from discreta.data.labelled import Labelled
from discreta.didicm.config import CUSTOM, CUSTOM_BACKBONE, DEMO, HEAD_DROPOUT, Config
from discreta.didicm.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from discreta.didicm.data.splits import Splits, make_splits
from discreta.didicm.diffusion.rate_matrix import RateMatrix
from discreta.didicm.networks.backbones import OWN, StockInput, stock_input
from discreta.didicm.networks.dinov2 import Dinov2
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.fitting import workflow_of
from discreta.didicm.run.parts import Parts
from discreta.didicm.run.processes import rate_matrix_of
from discreta.didicm.run.warm_start import beside_earlier, load_earlier
from discreta.errors import DiscretaError, first_few
from discreta.files import existing
from discreta.tensor_file import checksum
from discreta.training.contents import identity_of
from discreta.training.resuming import range_to_train_in, resumed
from discreta.training.run_folder import with_paths
from discreta.training.supplied import Supplied

_PRETRAINED_SIDE = 224
_UNEQUAL = 3  # the ratio of the largest class to the smallest


@dataclass(frozen=True)
class Plan:
    config: Config
    """With every default filled in."""
    splits: Splits
    fingerprint: str
    earlier: Classifier | None
    """The model of `model.init_from`."""
    module: Supplied | None
    """The user's own network or backbone."""
    process: RateMatrix | None
    """None for the uniform one."""
    parts: dict[str, dict[str, str]]
    """The identity of each part that the user passed."""

    @property
    def identity(self) -> dict[str, Any]:
        """What a resume may not change."""
        config = self.config
        return {
            "data": {
                "fingerprint": self.fingerprint,
                **config.data.model_dump(include={"image_size", "page", "pixel_range"}),
                **({"path": config.data.path} if self.may_change else {}),
            },
            "train": {"balance": config.train.balance},
            "diffusion": config.diffusion.model_dump(
                include={"schedule", "sigma_max", "wrong_labels", "process", "order"}
            ),
            **config.model_dump(include={"model", "degrade"}),
            **self.parts,
        }

    @property
    def may_change(self) -> tuple[str, ...]:
        return workflow_of(self.config).may_change if self.config.data.path else ()

    @property
    def counts(self) -> dict[str, int]:
        splits = self.splits
        parts = {
            "training": splits.train,
            "validation": splits.validation,
            "calibration": splits.calibration,
        }
        classes = Counter(part.classes[i] for part in parts.values() for i in part.labels)
        return {
            **{f"{name} images": len(part) for name, part in parts.items()},
            **{f"images of {name!r}": count for name, count in sorted(classes.items())},
        }


def make_plan(
    config: Config, given: Mapping[str, Labelled] | None = None, parts: Parts | None = None
) -> Plan:
    """Return the plan of a run. Nothing is written."""
    parts = parts or Parts()
    config, earlier = load_earlier(parts.named_in(config), parts.backbone)
    is_named = config.output_dir is not None
    config = with_paths(config, "didicm", config.data.path, bool(given))
    config = resumed(beside_earlier(config) if earlier and not is_named else config)
    parts.check_against(config)
    config = config.with_defaults(workflow_of(config).defaults)
    stock = None if earlier else stock_input(config.model.backbone)
    if config.model.frozen and stock:
        config = config.with_defaults({"model.pretrained": True})
    config = _with_crop_rule(config, stock, earlier)
    _refuse_unused_keys(config)
    if config.data.corrections:
        config = config.updated({"data.corrections": existing(config.data.corrections).resolve()})
    kept = earlier.trained_on if earlier and config.data.carve_unseen else None
    splits = make_splits(config, given, range_to_train_in(config, config.data.pixel_range), kept)
    config = config.updated({"data.pixel_range": splits.train.images.pixel_range})
    config = _with_defaults(config, splits, stock, demo=not (given or config.data.path))
    if (config.diffusion.wrong_labels or 0) >= (most := 1 - 1 / len(splits.train.classes)):
        raise DiscretaError(f"diffusion.wrong_labels must be below {most:.3g}, which is guessing")
    module = parts.module(config.seed)
    process = rate_matrix_of(config.diffusion, splits.train.classes, parts.process)
    identities = {module.name: module.identity} if module else {}
    if parts.loss is not None:
        identities["loss"] = identity_of(parts.loss)
    if process and parts.process is not None:
        identities["process"] = {"rates": checksum({"rates": process.rates})[:16]}
    return Plan(config, splits, splits.fingerprint(), earlier, module, process, identities)


def _with_crop_rule(config: Config, stock: StockInput | None, earlier: Classifier | None) -> Config:
    """Keep the images' proportions where the backbone can, and no batch has to train it."""
    if config.data.crop < 1:
        config = config.with_defaults({"data.crop_rule": "timm"})
    is_dinov2 = earlier and isinstance(getattr(earlier.network, "trunk", None), Dinov2)
    if config.model.frozen and (is_dinov2 or (stock and stock.any_shape)):
        return config.with_defaults({"data.crop_rule": "native"})
    if config.data.crop_rule == "native":
        raise DiscretaError(
            "data.crop_rule=native needs a frozen DINOv2, as in --config photos; "
            "set data.crop_rule=squash"
        )
    return config


def _refuse_unused_keys(config: Config) -> None:
    model, usual = config.model, dict(flatten(Config().model_dump()))
    changed = [key for key, value in flatten(config.model_dump()) if value != usual[key]]
    if model.frozen and model.conditioning != "bayes":
        raise DiscretaError(
            f"model.frozen needs model.conditioning=bayes, not {model.conditioning}"
        )
    if model.frozen and not (model.pretrained or model.init_from or model.backbone in OWN):
        warn("the frozen backbone has random weights; --config photos has a pretrained one")
    if config.data.crop < 1 and Preprocessing.of(config).keeps_whole:
        raise DiscretaError(
            f"data.crop would have no effect: data.crop_rule={config.data.crop_rule} keeps the "
            "whole image; set data.crop_rule=timm"
        )
    for keys, reason in workflow_of(config).unused.items():
        if unused := [key for key in changed if key.startswith(keys)]:
            raise DiscretaError(f"{first_few(unused)} would have no effect: {reason}")


def _with_defaults(config: Config, splits: Splits, stock: StockInput | None, demo: bool) -> Config:
    """Fill in the keys whose defaults depend on the data or the model."""
    if demo and not config.model.frozen:
        config = config.with_defaults(DEMO)
    data, model, train = config.data, config.model, splits.train
    values: dict[str, Any] = {
        "data.mean": data.mean or (stock and stock.mean) or IMAGENET_MEAN,
        "data.std": data.std or (stock and stock.std) or IMAGENET_STD,
    }
    if model.dropout is None:
        has_head = model.objective == "didicm" and model.conditioning == "head"
        values["model.dropout"] = HEAD_DROPOUT if has_head and model.backbone != CUSTOM else 0
    if config.train.balance is None:
        counts = np.bincount(train.labels)
        values["train.balance"] = bool(counts.max() >= _UNEQUAL * counts[counts > 0].min())
    if data.image_size is None and stock and model.frozen:
        values["data.image_size"] = stock.side
    elif data.image_size is None:
        # Pretrained weights expect a few positions to be left after their stride of 32.
        least, most = (64, stock.side) if stock and model.pretrained else (16, 64)
        if model.backbone == CUSTOM_BACKBONE and (model.pretrained or model.frozen):
            most = _PRETRAINED_SIDE
        side = max if Preprocessing.of(config).keeps_whole else min
        typical = typical_side(train.images, train.rows, side)
        values["data.image_size"] = min(most, max(least, typical))
    if not config.train.lengths:
        values["train.steps"] = min(3000, max(200, 60 * len(train) // config.train.batch_size))
    config = config.updated(values)
    return config.with_defaults({"calibration.per_class": config.train.balance})
