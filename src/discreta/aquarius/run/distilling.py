"""The config of a run of `distill`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from discreta.aquarius.config import Config
from discreta.aquarius.diffusion.samplers import DISTILLED
from discreta.aquarius.storage.stored import StoredModel
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing
from discreta.training.checkpoints import Checkpoints

MOST_STEPS = 4


def student_config(teacher: PathLike, out: Path, steps: int, overrides: Sequence[str]) -> Config:
    """Return the config of a run that distils `teacher`, on the captions that it trained on."""
    if not 1 <= steps <= MOST_STEPS:
        raise DiscretaError(f"a student takes from 1 to {MOST_STEPS} steps, and --steps is {steps}")
    asked, path = Config.load(None, overrides), existing(teacher).resolve()
    stored = StoredModel.open(path)
    training = stored.encoders.training
    if not asked.data.path and not training.get("data_fingerprint"):
        raise DiscretaError(f"{teacher}: only a run knows where its data is; add data.path=...")
    earlier = Config.upgraded(training.get("config", {}))
    kept: dict[str, Any] = {
        key: earlier[key] for key in ("seed", "data", "evaluation") if key in earlier
    }
    if asked.data.path:
        kept.pop("data", None)
    fixed = {
        "output_dir": str(out),
        "model.init_from": str(path),
        "teacher.path": str(path),
        "sampling.steps": steps,
        "sampling.solver": DISTILLED,
        "sampling.guidance_scale": 1,
        "diffusion.caption_dropout": 0,
    }
    if clash := sorted(fixed.keys() & {word.partition("=")[0].strip() for word in overrides}):
        raise DiscretaError(f"distill sets {clash[0]} itself; for the teacher, see teacher.*")
    usual = {
        "model.mode": "ternary" if stored.file.mode == "float" else stored.file.mode,
        "train": {"steps": 300, "batch_size": 16, "eval_every": 100, "ema_decay": 0.95},
        "optimizer.lr": earlier.get("optimizer", {}).get("lr", 2e-5) / 4,
    }
    if Checkpoints(out).steps():  # it resumes with its own
        usual = {}
    return asked.with_defaults(kept).with_defaults(usual).updated(fixed)
