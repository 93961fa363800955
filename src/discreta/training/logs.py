"""`metrics.jsonl`, which holds each logged step exactly once, and the callbacks that follow it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from discreta.callbacks import Callback, Row
from discreta.config import flatten
from discreta.errors import DiscretaError
from discreta.files import write_text
from discreta.training.config import RunConfig

NAME = "metrics.jsonl"


def read_rows(run: Path) -> list[Row]:
    """Return the complete rows; a crash may have cut the last one short."""
    rows = []
    for line in (run / NAME).read_bytes().splitlines() if (run / NAME).exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


class Log:
    """The log of a run that goes on from `step`. Later rows are dropped, to be written anew."""

    def __init__(
        self, run: Path, step: int, config: RunConfig, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.path = run / NAME
        self.callbacks = [*callbacks, *([_TensorBoard()] if config.train.tensorboard else [])]
        self.rows = [row for row in read_rows(run) if row["step"] <= step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows), reserved=True)
        keys = dict(flatten(config.model_dump(mode="json")))
        for callback in self.callbacks:
            callback.on_start(run, keys, [dict(row) for row in self.rows])

    @property
    def should_stop(self) -> bool:
        return any(callback.should_stop for callback in self.callbacks)

    def append(self, row: Row) -> None:
        try:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must not reach the disk before its rows
        except OSError as error:
            raise DiscretaError(f"{self.path}: cannot write: {error.strerror}") from error
        for callback in self.callbacks:
            callback.on_log(dict(row))

    def close(self) -> None:
        for callback in self.callbacks:
            if isinstance(callback, _TensorBoard):
                callback.writer.close()


class _TensorBoard(Callback):
    def on_start(self, run: Path, config: Mapping[str, Any], history: Sequence[Row]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise DiscretaError(
                "train.tensorboard needs TensorBoard: pip install tensorboard"
            ) from None
        last = history[-1]["step"] if history else -1
        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=last + 1)

    def on_log(self, row: Row) -> None:
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float):
                self.writer.add_scalar(key, value, row["step"])
