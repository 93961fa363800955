"""A study's keys, and what each model says of how its runs are planned, trained and scored."""

import hashlib
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from discreta.config import Document
from discreta.training.config import RunConfig
from discreta.versions import Format, Stored

Keys = dict[str, Any]


class Column(NamedTuple):
    heading: str
    factor: float = 1
    decimals: int = 3


class Planned(NamedTuple):
    config: RunConfig
    identity: Mapping[str, Any]
    scored_on: str
    """The fingerprint of the images that the run is scored on."""


class StudyConfig(Document):
    format: ClassVar[Format] = Format("study")
    defaults: ClassVar[RunConfig]
    columns: ClassVar[Mapping[str, Column]]
    plotted: ClassVar[Sequence[str]]
    checkpoints: ClassVar[Mapping[str, str]]
    """Those that are scored, with the titles of their tables. The first is plotted."""

    output_dir: str = Field("runs/study", min_length=1)
    """The folder for the tables, and for the runs under `runs/`."""
    base: Keys = Field(default_factory=dict)
    """Config keys for every run."""
    grid: dict[str, list[Any] | dict[str, Keys | None]] = Field(default_factory=dict)
    """Axes of conditions: a config key with a list of values, or a name with named sets of keys."""
    models: dict[str, Keys | None] = Field(min_length=1)
    """The contestants, each a name with its config keys."""
    seeds: list[int] = Field([0], min_length=1)
    """Every model runs under every condition with each of these."""
    learning_rates: list[float] = Field(default_factory=list)
    """If given, each model and condition takes the one that validates best with the first seed."""
    jobs: int = Field(1, ge=1, le=256)
    """Runs at a time. They share the cores, and the GPU."""

    @abstractmethod
    def plan(self, config: Any) -> Planned: ...

    @abstractmethod
    def run(self, config: Any) -> Stored:
        """Train or resume. Return each checkpoint's metrics, and a `validation` score to raise."""

    @abstractmethod
    def figure(self, metrics: Stored, column: str) -> float: ...

    @abstractmethod
    def legend(self, metrics: Sequence[Stored]) -> tuple[str, list[str]]:
        """Return a note on the columns, and those of them that say something of these runs."""

    @classmethod
    def _from_file(cls, values: dict[str, Any], file: Path) -> dict[str, Any]:
        return values  # a dot in an axis or a model's name is part of that name

    def cells(self) -> Iterator["Cell"]:
        axes = [
            [(f"{axis}={value}", {axis: value}) for value in values]
            if isinstance(values, list)
            else list(values.items())
            for axis, values in self.grid.items()
        ]
        for condition in itertools.product(*axes):
            for model, settings in self.models.items():
                config = self.defaults
                for layer in (self.base, *(keys for _, keys in condition), settings):
                    config = config.updated(layer or {})
                yield Cell(", ".join(name for name, _ in condition), model, config)


@dataclass(frozen=True)
class Cell:
    condition: str
    model: str
    config: RunConfig

    def run_config(self, folder: Path, seed: int, lr: float | None) -> RunConfig:
        """Return one run's config. Its folder is named by the values that the study sets."""
        config = self.config.updated({"seed": seed, **({"optimizer.lr": lr} if lr else {})})
        values = config.model_dump_json(exclude_unset=True, exclude={"device", "output_dir"})
        words = re.sub(r"[^a-z0-9]+", "-", f"{self.model} {self.condition}".lower())[:80]
        name = f"{words.strip('-')}-seed{seed}-{hashlib.sha256(values.encode()).hexdigest()[:8]}"
        return config.updated({"output_dir": folder / "runs" / name})
