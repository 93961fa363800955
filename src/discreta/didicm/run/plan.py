"""What a config comes to: its splits, and the value of every key that follows from them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from discreta.data.images import typical_side
from discreta.data.labelled import Labelled
from discreta.didicm.config import CUSTOM, DEMO, HEAD_DROPOUT, PAPER, Config
from discreta.didicm.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from discreta.didicm.data.splits import Splits, make_splits
from discreta.didicm.networks.backbones import timm_settings
from discreta.training.resuming import range_to_train_in, resumed
from discreta.training.run_folder import with_paths


@dataclass(frozen=True)
class Plan:
    config: Config
    """With every default filled in."""
    splits: Splits
    fingerprint: str

    @property
    def identity(self) -> dict[str, Any]:
        """What a resume may not change."""
        config = self.config
        return {
            "data": {
                "fingerprint": self.fingerprint,
                **config.data.model_dump(include={"image_size", "pixel_range"}),
            },
            "diffusion": config.diffusion.model_dump(include={"schedule", "sigma_max"}),
            **config.model_dump(include={"model", "degrade"}),
        }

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
    config: Config, given: Mapping[str, Labelled] | None = None, has_network: bool = False
) -> Plan:
    """Return the plan of a run. Nothing is written."""
    if has_network:
        config = config.updated({"model.backbone": CUSTOM}).with_defaults({"diffusion.draws": 1})
    config = resumed(with_paths(config, "didicm", config.data.path, bool(given)))
    stock = timm_settings(config.model.backbone)
    splits = make_splits(config, given, range_to_train_in(config, config.data.pixel_range))
    config = config.updated({"data.pixel_range": splits.train.images.pixel_range})
    config = _with_defaults(config, splits, stock, demo=not (given or config.data.path))
    return Plan(config, splits, splits.fingerprint())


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
    if not config.train.lengths:
        values["train.steps"] = min(3000, max(200, 60 * len(train) // config.train.batch_size))
    return config.updated(values)
