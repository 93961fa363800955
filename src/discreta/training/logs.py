"""`metrics.jsonl`, which holds each logged step exactly once, and the callbacks that follow it."""

import json
import os
from collections.abc import Sequence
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
        self.callbacks = callbacks
        self.rows = [row for row in read_rows(run) if row["step"] <= step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows), reserved=True)
        keys = dict(flatten(config.model_dump(mode="json")))
        for callback in self.callbacks:
            callback.on_start(run, keys, [dict(row) for row in self.rows])
        self._board = _summary_writer(run, self.rows) if config.train.tensorboard else None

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
        for key, value in row.items():
            if self._board and key != "step" and isinstance(value, int | float):
                self._board.add_scalar(key, value, row["step"])

    def close(self) -> None:
        if self._board:
            self._board.close()


def _summary_writer(run: Path, rows: Sequence[Row]) -> Any:
    """Return TensorBoard's writer, which drops what an earlier start wrote after `rows`."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise DiscretaError(
            "train.tensorboard needs TensorBoard: pip install tensorboard"
        ) from None
    return SummaryWriter(str(run / "tensorboard"), purge_step=rows[-1]["step"] + 1 if rows else 0)
