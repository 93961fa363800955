"""DiDiCM's config. The defaults are a small recipe for a user's own images."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from discreta.config import Section
from discreta.data import config as reading
from discreta.didicm.diffusion.forward import MIN_TIME
from discreta.didicm.diffusion.schedule import SCHEDULES, GeometricSchedule, Schedule
from discreta.didicm.migrations import CONFIG, REVISED_RECIPES
from discreta.training import config as common
from discreta.versions import Format

CUSTOM = "custom"
CUSTOM_BACKBONE = "custom_backbone"
MAX_SIDE = 4096
MAX_CLASSES = 100_000
HEAD_DROPOUT = 0.15
Colour = tuple[float, float, float]
ClassName = Annotated[str, Field(coerce_numbers_to_str=True)]
Spread = Annotated[float, Field(gt=0)]

DEMO: dict[str, Any] = {
    "data.image_size": 16,
    "augment.shift": 0.07,
    "model.width": 24,
    "train.steps": 1000,
    "train.eval_every": 250,
}
"""Further defaults without `data.path`, for the embedded digits."""

PAPER: dict[str, Any] = {
    "diffusion.draws": 1,
    "diffusion.label_mix": 0,
    "diffusion.weighting": "rate",
    "sampler.solver": "euler",
    "sampler.start": 1,
}
"""Further defaults with `model.conditioning=all`, which make it the paper's method."""

BAYES: dict[str, Any] = {"sampler.start": 1, "sampler.floor": 1e-6}
"""Further defaults with `model.conditioning=bayes`, whose scores need no allowance for error."""

FROZEN: dict[str, Any] = {"model.conditioning": "bayes", "train.steps": 30, "train.batch_size": 8}
"""Further defaults with `model.frozen`: the steps of each L-BFGS fit, and a batch to encode."""

PLACES = (
    "output_dir",
    "data.path",
    "data.cache_dir",
    "data.corrections",
    "model.backbone",
    "model.init_from",
)
"""The keys that can name a folder of the owner's, which a run records and a model file does not."""

PREPARATION = {
    *("page", "legacy_pixels", "pixel_range"),
    *("image_size", "crop", "crop_rule", "interpolation", "mean", "std"),
}
"""The `data` keys that say how an image becomes the network's input."""


class DataSection(reading.DataSection):
    path: str | None = Field(None, min_length=1)
    """Labelled images, in [any layout](data.md). Without it, the embedded digits."""
    image_size: int | None = Field(None, ge=2, le=MAX_SIDE)
    """The network's input side. By default a frozen backbone's, or else near the images' own."""
    crop_rule: Literal["native", "squash", "pad", "timm", "box"] = "squash"
    """How an image gets the network's shape. `native` keeps its proportions, and is the default
    with a frozen DINOv2. `squash` and `pad` make a square of all of it. `timm` crops the centre as
    timm does, and is the default if `data.crop` is set. `box` resizes the exact centre."""
    crop: float = Field(1.0, ge=0.1, le=1)
    """The share of the shorter side that a central crop keeps."""
    interpolation: Literal["bicubic", "bilinear", "lanczos", "nearest"] = "bicubic"
    """The filter that resizes an image."""
    mean: Colour | None = None
    """Subtracted from pixels in [0, 1]. By default ImageNet's, or the backbone's own."""
    std: tuple[Spread, Spread, Spread] | None = None
    """Divides the pixels, likewise."""
    ratio: float = Field(1.0, gt=0, le=1)
    """The stratified share of the training data that is kept, before any split is carved."""
    validation_share: float | None = Field(None, gt=0, lt=1)
    """Carved from the training data if no split is given. By default 10%, up to 5,000."""
    calibration_share: float | None = Field(None, ge=0, lt=1)
    """Carved from the training data, for temperature and sets. By default 10%, up to 5,000."""
    carve_unseen: bool = True
    """With `model.init_from`, carve no image that the earlier model was trained on."""
    label_noise: float = Field(0.0, ge=0, lt=1)
    """The share of training labels that are made wrong, for experiments."""
    corrections: str | None = Field(None, min_length=1)
    """A CSV file of [decisions on labels](audit.md), with columns `path` and `correct_label`."""
    cache_dir: str | None = Field(None, min_length=1)
    """Where a backbone's features are kept for later runs. By default, `~/.cache/discreta`."""


class DegradeSection(Section):
    resolution: int | None = Field(None, ge=1, le=MAX_SIDE)
    """Shrink to this side, then enlarge to `data.image_size` again."""
    blur: float = Field(0.0, ge=0, le=100)
    """The standard deviation of a Gaussian blur, in pixels."""
    noise: float = Field(0.0, ge=0)
    """The standard deviation of Gaussian noise, seeded for each image; white is 1."""
    jpeg: int | None = Field(None, ge=1, le=100)
    """Pass through JPEG at this quality."""


class AugmentSection(Section):
    flip: bool = False
    """Mirror half of the images. Off by default, because it changes the meaning of some."""
    shift: float = Field(0.08, ge=0, le=0.5)
    """The largest random shift, as a share of the side."""
    min_area: float | None = Field(None, gt=0, le=1)
    """Take a random crop with at least this share of the area, in place of the central one."""
    color_jitter: float = Field(0.0, ge=0, le=1)
    """The strength of random brightness, contrast and saturation."""
    rand_augment: str | None = Field(None, pattern=r"^rand(-(m|n|mstd|mmax|inc|p)[\d.]+)*$")
    """RandAugment in timm's notation, such as `rand-m7-mstd0.5-inc1`."""
    mixup: float = Field(0.0, ge=0)
    """Mixup's alpha."""
    cutmix: float = Field(0.0, ge=0)
    """CutMix's alpha. With mixup as well, each batch gets one of the two."""
    repeats: int = Field(1, ge=1)
    """Repeated augmentation: how many times an image appears in a row."""


class ModelSection(Section):
    backbone: str = "didirn8"
    """`didirn8`, `didirn18` … `didirn152`, a timm name, or a transformers hub name or folder."""
    width: int | None = Field(None, ge=4, le=512)
    """The channels of a DiDiRN's first stage. By default the paper's 64, and 32 for `didirn8`."""
    pretrained: bool = False
    """Start from the backbone's pretrained weights. A frozen backbone does so by default."""
    frozen: bool = False
    """Fit the head alone, on features that are computed once."""
    init_from: str | None = Field(None, min_length=1)
    """An earlier run or model to start from. Its classes are matched to the data's by name."""
    pooling: Literal["own", "all_tokens"] = "own"
    """How a transformers backbone's tokens become features: as in its own classifier, or the first
    beside the mean of all the others."""
    conditioning: Literal["head", "all", "bayes"] = "head"
    """Where the label and noise enter: a head, every block, or by Bayes' rule in a fitted head."""
    objective: Literal["didicm", "cross_entropy"] = "didicm"
    """`cross_entropy` trains the same backbone without conditioning, as a baseline."""
    loss: Literal["stock", "custom"] = "stock"
    """The objective's own loss. Passing `loss=` in Python makes this `custom`."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each training label that is spread over all classes."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Of the pooled features, after `train.early_epochs`. By default 0.15 with DiDiCM's head."""


class DiffusionSection(Section):
    process: Literal["uniform", "ordinal", "custom"] = "uniform"
    """Noise moves a label anywhere, or mostly to a class near it. `process=` sets `custom`."""
    order: list[ClassName] | None = Field(None, min_length=2)
    """The classes from the lowest to the highest. By default, by the numbers in their names."""
    schedule: Literal["log_linear", "geometric", "exponential"] = "log_linear"
    """The noise schedule."""
    sigma_max: float = Field(GeometricSchedule.sigma_max, gt=GeometricSchedule.sigma_min)
    """The geometric schedule's total noise at t = 1. The authors' is 1."""
    min_time: float = Field(MIN_TIME, gt=0, lt=1)
    """The smallest t in training. The paper's is 1e-5."""
    draws: int = Field(8, ge=1, le=1024)
    """Noise draws for each training image, stratified over time. The paper's is 1."""
    label_mix: float = Field(0.5, ge=0, le=1)
    """In `train.early_epochs`, the share of noisy labels drawn uniformly. The paper's is 0."""
    weighting: Literal["rate", "flat"] = "flat"
    """The loss's weight over time: the schedule's rate, as in the paper, or none."""
    wrong_labels: float | None = Field(None, ge=0, lt=1)
    """The share of the labels that the bayes head takes to be wrong. By default, estimated."""

    @model_validator(mode="after")
    def _sigma_is_used(self) -> Self:
        if self.schedule != "geometric" and self.sigma_max != GeometricSchedule.sigma_max:
            raise ValueError("diffusion.sigma_max needs diffusion.schedule=geometric")
        return self

    @property
    def noise(self) -> Schedule:
        geometric = self.schedule == "geometric"
        return (
            GeometricSchedule(sigma_max=self.sigma_max) if geometric else SCHEDULES[self.schedule]
        )


class SamplerSection(Section):
    method: Literal["cp", "cl", "full"] = "cp"
    """Diffuse class probabilities, class labels, or probabilities with all K queries a step."""
    solver: Literal["exact", "euler"] = "exact"
    """The reverse step. The paper's is `euler`."""
    steps: int = Field(8, ge=1, le=10_000)
    """Reverse steps."""
    particles: int = Field(16, ge=1, le=100_000)
    """CL's labels for each image."""
    label_choice: Literal["argmin", "argmax", "sample"] = "argmin"
    """The label at which CP queries the network."""
    queries: int = Field(1, ge=1, le=10_000)
    """How many labels CP queries in a step, to average their scores."""
    start: float = Field(0.9, gt=0, le=1)
    """The time at which sampling starts."""
    spacing: float = Field(1.0, ge=0.25, le=4)
    """The exact step's times are evenly spaced, to this power."""
    floor: float = Field(1e-3, gt=0, le=1)
    """The exact step's least probability for a class, times the number of classes."""


class CalibrationSection(Section):
    temperature: bool = True
    """Fit a temperature and apply it to predictions, if 10 calibration images are misclassified."""
    coverage: float = Field(0.9, gt=0, lt=1)
    """How often a prediction set should hold the true class."""
    per_class: bool = False
    """Keep that promise for each class, and not only on average. By default, as `train.balance`."""


class TrainSection(common.TrainSection):
    export: Literal["best", "last"] = "best"
    """Which checkpoint becomes the model: the best by validation (balanced) top-1, or the last."""
    balance: bool | None = None
    """Count all classes alike. By default, if the largest is at least 3 times the smallest."""
    early_epochs: float = Field(20.0, ge=0)
    """The first passes over the data, which have `diffusion.label_mix` and no `model.dropout`."""
    sync_batch_norm: bool = False
    """On several GPUs, take BatchNorm's statistics over all of them. The paper does not."""


class OptimizerSection(common.OptimizerSection):
    scale_by_ratio: bool = False
    """Divide the learning rate by the square root of `data.ratio`, as the weak recipe does."""


class Config(common.RunConfig):
    """Everything about a DiDiCM run. Sections may be given as dicts: `train={"steps": 100}`."""

    recipes: ClassVar[str] = "didicm"
    format: ClassVar[Format] = CONFIG
    revised: ClassVar[Mapping[str, Collection[str]]] = REVISED_RECIPES

    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()
    data: DataSection = DataSection()
    degrade: DegradeSection = DegradeSection()
    augment: AugmentSection = AugmentSection()
    model: ModelSection = ModelSection()
    diffusion: DiffusionSection = DiffusionSection()
    sampler: SamplerSection = SamplerSection()
    calibration: CalibrationSection = CalibrationSection()

    def shareable(self) -> Self:
        """Return this config with the bare names of its folders, for a file that others get."""
        backbone = self.model.backbone
        if backbone.startswith((".", "~", "/")) or ("/" in backbone and Path(backbone).is_dir()):
            backbone = f"./{Path(backbone).name}"
        paths = {
            "output_dir": self.output_dir,
            "data.path": self.data.path,
            "data.corrections": self.data.corrections,
            "model.init_from": self.model.init_from,
        }
        names = {key: Path(path).name or "." for key, path in paths.items() if path}
        return self.updated({**names, "model.backbone": backbone, "data.cache_dir": None})
