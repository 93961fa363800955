"""What the trainer needs to know of a model. A new model is a new `Task`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from discreta.callbacks import Row
from discreta.data.order import Order

Batch = dict[str, Tensor]


class Batches(Protocol):
    """The training data. Loader workers get a copy, so it holds no model."""

    @property
    def order(self) -> Order: ...

    @property
    def reads_files(self) -> bool:
        """Whether loading is slow enough to be worth worker processes by default."""

    def load(self, step: int, indices: np.ndarray, part: slice) -> Batch:
        """Return the samples `indices[part]` of a step's global batch, with their noise.

        The global generators are seeded beforehand. Noise that must not depend on the number
        of ranks is drawn for the whole batch, from the seed and `step`, and then sliced.
        """


class Task(ABC):
    model: nn.Module
    """The trainer moves it to the device, or shards it, in place. That may replace its parameters.

    Only the first rank's weights count, and `needs_weights` says where they may be left out.

    `loss` and `inspect` must call it as a whole, and equally often on every rank. `evaluate` and
    `export` are given a model of their own, which each rank may use in any way but to change it.
    """
    batches: Batches
    best_by: str | None = None
    """The key in `evaluate`'s result whose highest value marks the best checkpoint."""
    export_best: bool = False
    """Whether `export` gets the best checkpoint's weights, or the last."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean loss of a batch, from one call of `model`, which may be wrapped."""

    @abstractmethod
    def evaluate(self, model: nn.Module, step: int, history: Sequence[Row]) -> Row:
        """Return validation metrics of the averaged weights. Every rank takes part."""

    @abstractmethod
    def export(self, model: nn.Module, folder: Path, step: int) -> None:
        """Write the usable model to `folder`, on the first rank alone."""

    def before_step(self, step: int) -> None:  # noqa: B027
        """Adjust to a step, counted from 0. For exact resumes, depend on nothing else."""

    def around_passes(self) -> AbstractContextManager[object]:
        """Return the context of a step's forward and backward passes."""
        return nullcontext()

    def inspect(self, history: Sequence[Row]) -> Row:
        """Return further values for a row of the log, or raise to stop the run."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """Return what the task itself must carry over a resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Restore what `state_dict` returned."""
