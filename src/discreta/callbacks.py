"""Callbacks: the user's own code beside a run, to log it elsewhere or to stop it early."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from discreta.errors import DiscretaError

Row = dict[str, Any]


class Callback:
    """Subclass this, and pass instances as `train(config, callbacks=[...])`.

    Under torchrun, the first rank alone calls them.
    """

    should_stop: bool = False
    """Set this to end the run. It is then evaluated, exported and reported as after a last step."""

    def on_start(self, run: Path, config: Mapping[str, Any], history: Sequence[Row]) -> None:
        """Take the run's folder, its dotted keys, and the rows from before a resume."""

    def on_log(self, row: Row) -> None:
        """Take a row of `metrics.jsonl`, just after it is written. It always has `step`."""

    def on_end(self, run: Path, metrics: Mapping[str, Any]) -> None:
        """Take the final figures, once the model and the report are in the run's folder."""


@dataclass
class EarlyStopping(Callback):
    """Stops once `metric` has not improved in `patience` of the rows that hold it."""

    metric: str
    patience: int = 3
    mode: Literal["min", "max"] | None = None
    """Which way is better. By default up for an accuracy, such as `val_top1`, and else down."""
    _values: list[float] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.patience < 1 or self.mode not in ("min", "max", None):
            raise DiscretaError("EarlyStopping needs a patience of 1 or more, and mode min or max")
        if self.mode is None:
            self.mode = "max" if self.metric.endswith(("top1", "top5", "clip_ratio")) else "min"

    def on_start(self, run: Path, config: Mapping[str, Any], history: Sequence[Row]) -> None:
        self._values = []
        self.should_stop = False
        for row in history:
            self.on_log(row)

    def on_log(self, row: Row) -> None:
        if self.metric in row:
            self._values.append(row[self.metric])
            best = max(self._values) if self.mode == "max" else min(self._values)
            self.should_stop |= len(self._values) - self._values.index(best) > self.patience
        elif not self._values and any(key.startswith("val_") for key in row):
            raise DiscretaError(f"EarlyStopping: the log has no {self.metric}: {', '.join(row)}")
