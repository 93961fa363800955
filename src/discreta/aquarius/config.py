"""Aquarius's config. The defaults are a small recipe, in pixels, for a user's own images."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from discreta.aquarius.diffusion.ddpm import USUAL_BETAS, Ddpm
from discreta.aquarius.diffusion.flow import Flow
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.diffusion.samplers import SAMPLERS
from discreta.aquarius.lowbit.backend_table import CHOICES
from discreta.aquarius.migrations import CONFIG, REVISED_RECIPES
from discreta.config import Section
from discreta.data import config as reading
from discreta.data.captioned import CAPTION_TEMPLATE
from discreta.data.digits import UNSEEN_PAIRS
from discreta.training import config as common
from discreta.versions import Format

SEEDED = "seeded"
INHERITED = "inherited"
PROCESS_KEYS = {"schedule", "betas", "prediction", "clip"}
MAX_SIDE = 4096
MAX_TOKENS = 4096
Channels = Annotated[int, Field(ge=1)]
Beta = Annotated[float, Field(gt=0, lt=1)]
Timestep = Annotated[int, Field(ge=0, lt=Process.length)]

DEMO: dict[str, Any] = {
    "data.image_size": 16,
    "data.caption_template": "a {}",
    "data.unseen_classes": UNSEEN_PAIRS,
    "text.encoder": SEEDED,
    "model.channels": [64, 64],
    "train.steps": 750,
    "train.eval_every": 750,
    "evaluation.count": 150,
}
"""Further defaults without `data.path`, for the embedded digits."""
DEMO_WITH_MUON = {"optimizer.lr": 0.016}


class DataSection(reading.DataSection):
    path: str | None = Field(None, min_length=1)
    """Captioned or labelled images, in [any layout](data.md). Without it, the embedded digits."""
    image_size: int | None = Field(None, ge=4, le=MAX_SIDE)
    """The longest side. By default the images' own, up to 64 (with a VAE, 256)."""
    crop: bool = False
    """Cut images to squares, or to their buckets, as the original does. Otherwise all is seen."""
    min_side: int | None = Field(None, ge=4, le=MAX_SIDE)
    """Train images near their own size, with sides from this to `image_size`."""
    bucket_step: int = Field(64, ge=1)
    """With `min_side`, the sides of buckets are multiples of this."""
    caption_template: str = CAPTION_TEMPLATE
    """The caption of labelled images; `{}` stands for the class."""
    unseen_classes: list[str] = Field(default_factory=list)
    """Classes that are kept out of training, and evaluated separately."""
    cache_dir: str | None = Field(None, min_length=1)
    """Where latents and embeddings are kept. By default, `cache/` in the run folder."""

    @field_validator("caption_template")
    @classmethod
    def _has_placeholder(cls, template: str) -> str:
        if "{}" not in template:
            raise ValueError("it needs {} where the class name goes")
        return template

    @model_validator(mode="after")
    def _sides_in_order(self) -> Self:
        if self.min_side and self.image_size and self.min_side > self.image_size:
            raise ValueError("data.min_side is above data.image_size; lower it, or set it to null")
        return self


class TextSection(Section):
    encoder: str | None = Field("sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    """A transformers model by hub name or folder; `seeded`, a tiny random one; or `inherited`."""
    revision: str | None = None
    """The hub's commit, or a folder's digest. It is filled in, and then held to."""
    max_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    """Cut captions and prompts to this many tokens. Without it, they are read whole."""
    tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    """Without `max_tokens`, the length of padded text. It is raised to the longest caption's."""
    normalize: bool = True
    """Give each token's embedding zero mean and unit variance. The original does not."""
    mask: bool = True
    """Hide padding from cross-attention. The original does not."""
    encoder_mask: bool = True
    """Hide padding from the encoder itself. Stable Diffusion does not."""

    @property
    def sees_padding(self) -> bool:
        """Whether a picture depends on the length that its prompt is padded to."""
        return not (self.mask and self.encoder_mask)


class LatentsSection(Section):
    vae: str | None = Field(None, min_length=1)
    """An `AutoencoderKL` by hub name or folder, or `inherited`. Without it, pixels."""
    revision: str | None = None
    """The hub's commit, or a folder's digest. It is filled in, and then held to."""
    patch: int = Field(4, ge=1, le=64)
    """Without a VAE, the side of the squares of pixels that become one position."""
    grey: bool = False
    """Without a VAE, give each pixel one channel in place of three."""


class ModelSection(Section):
    family: Literal["unet", "dit"] = "unet"
    """The denoiser: a UNet, or a diffusion transformer."""
    mode: Literal["ternary", "binary", "float"] = "ternary"
    """The weights' values."""
    group_size: int = Field(128, ge=1, le=2**16)
    """Weights that share a scale."""
    channels: list[Channels] = Field([64, 128], min_length=1)
    """Each level's width; a DiT has the widest alone. The original's is [256, 512, 1024, 1024]."""
    layers_per_block: int = Field(1, ge=1)
    """Blocks at each level. The original has 2, and a DiT by default 3."""
    heads: int = Field(4, ge=1)
    """Attention heads. The original has 8."""
    patch: int = Field(1, ge=1, le=64)
    """The side of the squares of positions that are a DiT's tokens. With a VAE, by default 2."""
    head_channels: int | None = Field(None, ge=0, le=1024)
    """The width of the head that refines a model in pixels. By default 32; 0 is no head."""
    init_from: str | None = Field(None, min_length=1)
    """An earlier run or model to fine-tune. Its architecture and encoders become the defaults."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if any(width % 32 or width % self.heads for width in self.channels):
            raise ValueError("model.channels must be multiples of 32 and of model.heads")
        if self.patch > 1 and self.family != "dit":
            raise ValueError("model.patch is for model.family=dit; see latents.patch")
        return self


class DiffusionSection(Section):
    schedule: Literal["cosine", "linear", "scaled_linear", "flow"] = "cosine"
    """The noise schedule, over 1,000 timesteps. `flow` is rectified flow."""
    betas: tuple[Beta, Beta] = USUAL_BETAS
    """The noise that the first and the last timestep of a linear schedule add."""
    prediction: Literal["x0", "v", "epsilon"] = "x0"
    """What the network predicts: the clean image, the velocity or the noise."""
    clip: bool = False
    """In sampling, hold each estimate of the clean image to the range of pixels."""
    min_snr: float | None = Field(None, gt=0)
    """Weight the loss by the signal-to-noise ratio, capped at this. The original does not."""
    largest_weight: float | None = Field(None, ge=1)
    """Weight x0's error by 1 / σ², up to this. By default 4; the original's is 1."""
    caption_dropout: float = Field(0.1, ge=0, lt=1)
    """The share of captions replaced by an empty one, which guidance needs. The original's is 0."""

    @model_validator(mode="after")
    def _one_weighting(self) -> Self:
        if (self.largest_weight or 1) > 1 and (self.min_snr or self.prediction != "x0"):
            raise ValueError("diffusion.largest_weight needs prediction x0, and no min_snr")
        if self.schedule in ("cosine", "flow") and self.betas != USUAL_BETAS:
            raise ValueError("diffusion.betas are for the schedules linear and scaled_linear")
        if self.schedule == "flow" and self.prediction == "epsilon":
            raise ValueError(
                "a flow starts from pure noise, where epsilon tells nothing; use v or x0"
            )
        return self

    @property
    def process(self) -> Process:
        if self.schedule == "flow":
            return Flow(prediction=self.prediction, clip=self.clip)
        return Ddpm(**self.model_dump(include=PROCESS_KEYS))


class SamplingSection(Section):
    steps: int = Field(8, ge=1, le=1000)
    """The pipeline's default number of denoising steps."""
    solver: str = "dpmpp_2m"
    """The pipeline's default sampler: `dpmpp_2m`, `dpmpp_2m_sde`, `ddim` or `distilled`."""
    guidance_scale: float = Field(5.0, ge=0)
    """The pipeline's guidance. 1 is none. By default 3 for a flow, and 1 without dropout."""
    guidance_interval: tuple[Timestep, Timestep] = (300, 800)
    """The guided timesteps, for a flow by default [500, 900]. Other steps cost half as much."""

    @field_validator("solver")
    @classmethod
    def _is_known(cls, solver: str) -> str:
        if solver not in SAMPLERS:
            raise ValueError(f"choose {', '.join(SAMPLERS)}")
        return solver

    @field_validator("guidance_interval")
    @classmethod
    def _lower_first(cls, interval: tuple[int, int]) -> tuple[int, int]:
        if interval[0] > interval[1]:
            raise ValueError("give the lower timestep first")
        return interval


class TeacherSection(Section):
    path: str | None = Field(None, min_length=1)
    """A model that this run learns from. `distill` and `convert` set it."""
    goal: Literal["steps", "outputs"] = "steps"
    """Draw its pictures in `sampling.steps`, as in `distill`, or match it, as in `convert`."""
    steps: int = Field(8, ge=1, le=1000)
    """The teacher's steps. `convert` varies them up to twice this; `distill` rounds them up."""
    guidance_scale: float | None = Field(None, ge=1)
    """The guidance with which the teacher draws. By default, its own."""


class ConversionSection(Section):
    samples: int | None = Field(None, ge=2, le=10**7)
    """Pictures that the teacher draws to learn from: 1,024, or fewer within `train.minutes`."""
    calibration: int | None = Field(None, ge=0, le=4096)
    """Inputs that guide the rounding: 128, or more within `train.minutes`. 0 rounds plainly."""
    magnification: float = Field(12.0, ge=0, le=1000)
    """The extra weight of errors [in the first steps](aquarius-method.md#converting)."""
    max_mb: float | None = Field(None, gt=0)
    """Fill a file of this size with fragile layers in 16 bits. By default, the few worst alone."""

    @property
    def examples(self) -> int:
        """The `calibration`, where no budget of time has set it."""
        return 128 if self.calibration is None else self.calibration


class EvaluationSection(Section):
    prompts: list[str] = Field(default_factory=list)
    """For the sample grids. By default the classes, or some validation captions."""
    count: int = Field(200, ge=1)
    """Images generated for prompt agreement, or at most for the distances in features."""
    backend: Literal[CHOICES] = "auto"  # type: ignore[valid-type]
    """The backend for the samples at the end of training."""
    feature_model: str = "facebook/dinov2-small"
    """For kernel_distance and feature_frechet_distance: an image model, by hub name or folder."""
    clip_model: str = "openai/clip-vit-base-patch32"
    """For clip_ratio, by hub name or folder."""
    clip_captions: int = Field(100, ge=2)
    """Validation captions that clip_ratio is taken over."""
    track_clip: bool = False
    """Measure clip_ratio at every evaluation in training."""
    guards: bool = True
    """Stop after three logs in a row with runaway activations or a collapsed output."""


class TrainSection(common.TrainSection):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is 16 bits on CUDA alone. On a CPU with BF16, the default is `bf16`."""
    batch_size: int = Field(32, ge=1, le=2**20)
    """Samples in a step, over all ranks and accumulations; with `latent_pixels`, the most."""
    latent_pixels: int | None = Field(None, ge=1)
    """A budget of latent positions in a step, which sets each bucket's batch size."""


class OptimizerSection(common.OptimizerSection):
    name: Literal["adamw", "lamb", "muon"] = "muon"
    """The optimizer. `muon` steps the hidden matrices with Muon, and the rest with AdamW."""
    lr: float = Field(8e-3, gt=0)
    """The peak learning rate. With another optimizer than `muon`, the default is 0.002."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay. Biases and norms have none."""

    @model_validator(mode="after")
    def _usual_rate(self) -> Self:
        if self.name != "muon" and "lr" not in self.model_fields_set:
            vars(self)["lr"] = common.OptimizerSection().lr  # and it still counts as not set
        return self


class Config(common.RunConfig):
    """Everything about an Aquarius run. Sections may be given as dicts: `train={"steps": 100}`."""

    recipes: ClassVar[str] = "aquarius"
    format: ClassVar[Format] = CONFIG
    revised: ClassVar[Mapping[str, Collection[str]]] = REVISED_RECIPES

    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()
    data: DataSection = DataSection()
    text: TextSection = TextSection()
    latents: LatentsSection = LatentsSection()
    model: ModelSection = ModelSection()
    diffusion: DiffusionSection = DiffusionSection()
    sampling: SamplingSection = SamplingSection()
    teacher: TeacherSection = TeacherSection()
    conversion: ConversionSection = ConversionSection()
    evaluation: EvaluationSection = EvaluationSection()


class SafetySection(Section):
    checker: str | None = None
    """The safety checker of the Stable Diffusion pipeline that the model was converted from."""
    revision: str | None = None


class PipelineConfig(Section):
    """What a pipeline needs besides its UNet. It is stored in the model file."""

    text: TextSection
    latents: LatentsSection
    diffusion: DiffusionSection
    sampling: SamplingSection
    safety: SafetySection = SafetySection()
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    sizes: list[tuple[int, int]] = Field(default_factory=list)
    """Each (width, height) that it trained at, where that is known."""
