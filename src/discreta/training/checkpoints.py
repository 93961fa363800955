"""The checkpoints of a run: one file each, which counts only once it is complete."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from discreta.console import warn
from discreta.errors import DamagedFileError, DiscretaError
from discreta.files import remove
from discreta.tensor_file import TensorFormat
from discreta.training.shards import whole
from discreta.training.world import World

CHECKPOINT = TensorFormat("discreta.checkpoint")


@dataclass(frozen=True)
class Checkpoint:
    parts: dict[str, dict[str, Tensor]]
    """The tensors of "model", "average", "optimizer" and "task"."""
    progress: dict[str, Any]

    @classmethod
    def read(cls, path: Path, verify: bool = True) -> "Checkpoint":
        tensors, progress = CHECKPOINT.read(path, verify)
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        return cls(parts, progress)

    @property
    def step(self) -> int:
        return self.progress["step"]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The weights to use: the average, if the run kept one."""
        return self.parts.get("average", self.parts["model"])


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.safetensors"

    def steps(self) -> list[int]:
        files = {path.stem[5:]: path for path in self.folder.glob("step-*.safetensors")}
        return sorted(int(n) for n, p in files.items() if n.isdecimal() and p == self.path(int(n)))

    def save(self, checkpoint: Checkpoint, keep: int, world: World) -> None:
        """Write a checkpoint, and only then prune the old ones. Every rank takes part."""
        tensors = {
            f"{part}/{name}": tensor
            for part, named in checkpoint.parts.items()
            for name, tensor in named.items()
        }

        def write(values: Iterator[Tensor]) -> None:
            path = self.path(checkpoint.step)
            CHECKPOINT.write(path, tensors, checkpoint.progress, values=values)
            self._prune(keep)

        world.feed_first(write, (whole(tensors[key]) for key in sorted(tensors)))

    def _prune(self, keep: int) -> None:
        steps = self.steps()
        kept = set(steps[-keep:])
        for step in steps[-keep:]:  # a run that falls back on one of these needs its best, too
            with suppress(DiscretaError):
                kept.add(CHECKPOINT.peek(self.path(step)).get("best_step", step))
        for step in set(steps) - kept:
            remove(self.path(step))
        for leftover in self.folder.glob(".step-*.partial"):
            shutil.rmtree(leftover)

    def newest_good(self) -> Checkpoint | None:
        """Return the newest sound checkpoint, or None if there are none at all."""
        damaged = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.read(self.path(step))
            except DamagedFileError as error:
                damaged.append(error)
                continue
            for problem in damaged:
                warn(f"{problem}; using the checkpoint of step {step}")
            return checkpoint
        if damaged:
            raise DiscretaError(
                f"{damaged[0]}, and there is no sound checkpoint before it. Restore it, "
                "or choose another output_dir to start again"
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints beyond `step`, so that none counts as one to keep."""
        for later in (later for later in self.steps() if later > step):
            self.path(later).rename(self.path(later).with_suffix(".damaged"))
