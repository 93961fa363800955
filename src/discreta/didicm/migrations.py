"""The formats that DiDiCM stores, and how each earlier version becomes today's."""

from discreta.data.config import BEFORE_VERSION_2
from discreta.tensor_file import TensorFormat
from discreta.versions import Format, Stored, added

_CONFIG_1 = {
    **BEFORE_VERSION_2,
    "calibration.per_class": False,
    "data.cache_dir": None,
    "data.carve_unseen": False,
    "data.corrections": None,
    "data.crop_rule": "box",
    "data.interpolation": "bicubic",
    "diffusion.min_time": 1e-3,
    "diffusion.order": None,
    "diffusion.process": "uniform",
    "diffusion.sigma_max": 7.0,
    "diffusion.wrong_labels": None,
    "model.frozen": False,
    "model.init_from": None,
    "model.loss": "stock",
    "model.pooling": "all_tokens",
    "optimizer.full_lr_steps": 1,
    "train.balance": False,
    "train.minutes": None,
    "train.shard": False,
    "train.sync_batch_norm": True,
}
"""What each later key meant in a config of version 1 that lacks it."""

REVISED_RECIPES = {
    "finetune": ["augment.flip", "model.conditioning"],
    "imagenet_strong": [
        "data.crop_rule",
        "data.find_copies",
        "diffusion.min_time",
        "model.label_smoothing",
    ],
    "imagenet_weak": ["data.crop_rule", "data.find_copies", "diffusion.min_time"],
}
"""The keys that each recipe has changed since its release. A resume keeps its own values."""

CONFIG = Format("config", [[added(_CONFIG_1)]])
CLASSIFIER = TensorFormat(
    "discreta.classifier",
    [
        [added({"shares": None, "novelty_threshold": None, "architecture": None})],
        [added({"network_identity": {}})],  # and its config is of version 2
    ],
)
FEATURES = TensorFormat("discreta.features")
FOLDS = TensorFormat("discreta.folds")
LABELS = TensorFormat("discreta.labels")


def _none_left_out(audit: Stored) -> None:
    for pair in audit.get("duplicates", []):
        pair["left_out"] = False


AUDIT = Format("discreta.audit", [[added({"estimate": None, "compared": False}), _none_left_out]])
