"""`metrics.jsonl`, which holds each logged step exactly once, and its TensorBoard twin."""

import json
import os
from pathlib import Path
from typing import Any

from discreta.errors import DiscretaError
from discreta.files import write_text
from discreta.training.task import Row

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

    def __init__(self, run: Path, step: int, tensorboard: bool) -> None:
        self.path = run / NAME
        self._board = _summary_writer(run / "tensorboard", step) if tensorboard else None
        self.rows = [row for row in read_rows(run) if row["step"] <= step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows), reserved=True)

    def append(self, row: Row) -> None:
        try:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must not reach the disk before its rows
        except OSError as error:
            raise DiscretaError(f"{self.path}: cannot write: {error.strerror}") from error
        if self._board:
            for key, value in row.items():
                if key != "step" and isinstance(value, int | float):
                    self._board.add_scalar(key, value, row["step"])

    def close(self) -> None:
        if self._board:
            self._board.close()


def _summary_writer(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise DiscretaError(
            "train.tensorboard needs TensorBoard: pip install tensorboard"
        ) from None
    return SummaryWriter(str(folder), purge_step=step + 1)
