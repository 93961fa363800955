"""The formats that Aquarius stores, and how each earlier version becomes today's."""

from discreta.data.config import BEFORE_VERSION_2
from discreta.versions import Format, added

EARLIER_DEFAULTS = {"conversion.calibration": 128, "conversion.magnification": 0}
"""A run that was no conversion stored these too, or means them, without having asked for them."""

_CONFIG_1 = {
    **BEFORE_VERSION_2,
    **EARLIER_DEFAULTS,
    "conversion.max_mb": None,
    "conversion.samples": None,
    "data.crop": True,
    "diffusion.betas": [1e-4, 0.02],
    "diffusion.clip": False,
    "diffusion.largest_weight": 1,
    "evaluation.feature_model": "facebook/dinov2-small",
    "latents.grey": False,
    "model.family": "unet",
    "model.head_channels": 0,
    "model.patch": 1,
    "optimizer.full_lr_steps": 1,
    "sampling.guidance_interval": [0, 999],
    "sampling.solver": "ddim",
    "teacher.goal": "steps",
    "teacher.guidance_scale": None,
    "teacher.path": None,
    "teacher.steps": 8,
    "text.encoder_mask": True,
    "text.max_tokens": 32,
    "text.tokens": None,
    "train.minutes": None,
    "train.shard": False,
}
"""What each later key meant in a config of version 1 that lacks it, or in a pipeline's settings."""

DIGESTED_BEFORE_VERSION_2 = (
    ".json",
    ".safetensors",
    ".bin",
    ".txt",
    ".model",
    ".tiktoken",
    ".jinja",
)
"""The revision of a local encoder then covered every such file in its folder, its own or not."""

REVISED_RECIPES = {
    "coco": [
        "data.crop",
        "data.find_copies",
        "diffusion.largest_weight",
        "optimizer.name",
        "sampling.solver",
        "sampling.steps",
        "text.max_tokens",
        "train.accumulation",
    ],
    "emoji": ["text.max_tokens"],
    "fashion_mnist": ["model.channels", "text.max_tokens"],
    "folder": ["latents.vae"],
}
"""The keys that each recipe has changed since its release. A resume keeps its own values."""

CONFIG = Format("config", [[added(_CONFIG_1)]])
_CONVERSION_1 = {"settings.conversion.magnification": 0, "keeps_student": True}
CONVERSION = Format("discreta.conversion", [[added(_CONVERSION_1)]])
