"""The config keys that both models share."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from discreta.config import Document, Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSection(Section):
    steps: int | None = Field(None, ge=1)
    """Optimizer steps. Without this, `epochs` or `minutes`, the length follows from the data."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the training data, in place of `steps`."""
    minutes: float | None = Field(None, gt=0, le=10**6)
    """A [time budget](training.md#a-time-budget) for the steps, from which `steps` is derived."""
    batch_size: int = Field(64, ge=1, le=2**20)
    """Samples in a step, over all ranks and accumulations."""
    accumulation: int = Field(1, ge=1, le=2**16)
    """Parts into which each rank splits its share of a batch, to save memory."""
    shard: bool = False
    """[Divide](training.md#sharding) the weights, the optimizer and the average among the ranks."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Mixed precision. `auto` is bf16 on CUDA (fp16 before Ampere), and fp32 elsewhere."""
    ema_decay: float = Field(0.99, ge=0, lt=1)
    """Decay of the weight average that is evaluated and exported. 0 turns it off."""
    log_every: int = Field(50, ge=1)
    """Steps between rows of `metrics.jsonl`."""
    eval_every: int = Field(500, ge=1)
    """Steps between evaluations on the validation data."""
    checkpoint_every: int = Field(500, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints are kept, besides the best."""
    workers: int | None = Field(None, ge=0, le=256)
    """Loader processes for each rank. By default, some where decoding files is the slow part."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    tensorboard: bool = False
    """Also log to `tensorboard/` in the run folder. Needs the `tensorboard` extra."""

    @property
    def lengths(self) -> list[str]:
        """The keys that say how long the run is."""
        return [f"train.{key}" for key in ("steps", "epochs", "minutes") if getattr(self, key)]

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if len(self.lengths) > 1:
            raise ValueError(f"set {self.lengths[0]} or {self.lengths[1]}, not both")
        return self


class OptimizerSection(Section):
    name: Literal["adamw", "lamb", "muon"] = "adamw"
    """The optimizer. `muon` steps the hidden matrices with Muon, and the rest with AdamW."""
    lr: float = Field(2e-3, gt=0)
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay of the first and second moments."""
    weight_decay: float = Field(0.01, ge=0)
    """Decoupled weight decay. Biases and norms have none."""
    clip_norm: float | None = Field(1.0, gt=0)
    """The largest norm of the gradient; `null` for no clipping."""
    warmup_steps: int | None = Field(None, ge=0)
    """Steps of linear warm-up. By default, 5% of the run."""
    warmup_epochs: float | None = Field(None, ge=0)
    """The warm-up in epochs, in place of `warmup_steps`."""
    decay_steps: int | None = Field(None, ge=1)
    """The step at which the cosine decay ends. By default, the last."""
    full_lr_steps: int = Field(1, ge=1)
    """A schedule with fewer steps than this has its learning rate lowered in proportion."""
    final_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The learning rate at the end of the decay, as a share of the peak."""
    fused: bool = True
    """Use AdamW's fused kernel."""

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_steps is not None and self.warmup_epochs is not None:
            raise ValueError("set optimizer.warmup_steps or optimizer.warmup_epochs, not both")
        return self


class RunConfig(Document):
    output_dir: str | None = Field(None, min_length=1)
    """The run folder. By default, one under `runs/` that is named after the model and the data."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the weights, splits, order, augmentation and noise."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()

    @classmethod
    def _from_file(cls, values: dict[str, Any], file: Path) -> dict[str, Any]:
        """A run's `config.yaml` has every key of its time. A user's file takes today's defaults."""
        values = super()._from_file(values, file)
        if "version" not in values or not isinstance(values.get("optimizer"), dict):
            return values
        upgraded = cls.upgraded(values, file)  # which adds the keys of later times
        is_stored = upgraded["optimizer"].keys() >= OptimizerSection.model_fields.keys()
        return upgraded if is_stored else values
