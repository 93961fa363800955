"""A study's keys, and what each model says of how its runs are planned, trained and scored."""

import inspect
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field

from discreta.config import Document, Overrides, as_config, flatten, merge, nest
from discreta.errors import DiscretaError
from discreta.files import PathLike
from discreta.studies.cells import Cell, Parts
from discreta.training.config import RunConfig
from discreta.versions import Format, Stored

Keys = dict[str, Any]
_WRITTEN = str | Real | Path | list | tuple | dict | None  # values whose text can name a condition


class Column(NamedTuple):
    heading: str
    factor: float = 1
    decimals: int = 3
    is_plotted: bool = False


class Planned(NamedTuple):
    config: RunConfig
    identity: Mapping[str, Any]
    scored_on: str
    """The fingerprint of the images that the run is scored on."""


class StudyConfig(Document):
    format: ClassVar[Format] = Format("study")
    run_config: ClassVar[type[RunConfig]]
    train: ClassVar[Callable[..., Path]]
    """The model's own. Its keyword arguments may stand among a study's config keys."""
    columns: ClassVar[Mapping[str, Column]]
    checkpoints: ClassVar[Mapping[str, str]]
    """Those that are scored, with the titles of their tables. The first is plotted."""

    output_dir: str = Field("runs/study", min_length=1)
    """The folder for the tables, and for the runs under `runs/`."""
    recipe: str | None = Field(None, min_length=1)
    """A recipe or a config file that every run starts from."""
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
    def plan(self, config: Any, parts: Parts) -> Planned: ...

    @abstractmethod
    def run(self, config: Any, parts: Parts) -> Stored:
        """Train or resume. Return each checkpoint's metrics, and a `validation` score to raise."""

    @abstractmethod
    def figure(self, metrics: Stored, column: str) -> float | None: ...

    @abstractmethod
    def legend(self, metrics: Sequence[Stored]) -> tuple[str, list[str]]:
        """Return a note on the columns, and those of them that say something of these runs."""

    def tests(self) -> dict[str, Keys]:
        """Return the named corruptions under which every trained model is scored as well."""
        return {}

    def rescore(self, config: Any, parts: Parts, tests: Sequence[Keys]) -> Iterator[Stored]:
        """Yield each checkpoint's metrics under each of `tests`, without training."""
        yield from ()

    @classmethod
    def of(
        cls,
        given: PathLike | Mapping[str, Any],
        overrides: Overrides | None = None,
        parts: Parts | None = None,
    ) -> Self:
        """Return the study in a file, a recipe or a mapping, with `parts` for every run."""
        if unknown := sorted((parts or {}).keys() - cls._arguments()):
            known = ", ".join(sorted(cls._arguments()))
            raise DiscretaError(f"a study takes no argument '{unknown[0]}'; it takes {known}")
        study = cls(**given) if isinstance(given, Mapping) else as_config(cls, given)
        return as_config(cls, study, overrides).updated({"base": parts} if parts else {})

    @classmethod
    def _arguments(cls) -> set[str]:
        return inspect.signature(cls.train).parameters.keys() - {"config", "overrides"}

    @classmethod
    def _from_file(cls, values: dict[str, Any], file: Path) -> dict[str, Any]:
        return values  # a dot in an axis or a model's name is part of that name

    def updated(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with `values`, which holds the user's objects themselves."""
        study = self
        for key, value in flatten(values):
            study = type(self)(**_overridden(dict(study), key, value))
        return study

    def cells(self) -> Iterator[Cell]:
        start = self.run_config.load(self.recipe)
        axes = [_conditions(axis, values) for axis, values in self.grid.items()]
        for condition in itertools.product(*axes):
            for model, settings in self.models.items():
                config = start
                parts = []
                for layer in filter(None, (self.base, *(keys for _, keys in condition), settings)):
                    own = layer.keys() & self._arguments()
                    parts.append({name: layer[name] for name in own})
                    config = config.updated({k: v for k, v in layer.items() if k not in own})
                yield Cell.of(", ".join(name for name, _ in condition), model, config, parts)


def _conditions(
    axis: str, values: list[Any] | dict[str, Keys | None]
) -> list[tuple[str, Keys | None]]:
    if isinstance(values, dict):
        return list(values.items())
    if not all(isinstance(value, _WRITTEN) for value in values):
        raise DiscretaError(f"grid: name each value of '{axis}', as {{name: {{'{axis}': value}}}}")
    return [(f"{axis}={value}", {axis: value}) for value in values]


def _overridden(study: Keys, key: str, value: object) -> Keys:
    """Set a dotted key. A dot may be part of a name, and a set of keys may be dotted or nested."""
    for path, keys in sorted(_sets_of_keys(study), key=lambda found: -len(".".join(found[0]))):
        if key.startswith(prefix := f"{'.'.join(path)}."):
            changed = merge(nest(keys or {}), nest({key.removeprefix(prefix): value}))
            return _replaced(study, path, changed)
    if key.startswith("grid.") and isinstance(value, list):
        return _replaced(study, key.split(".", 1), value)
    return merge(study, nest({key: value}))


def _sets_of_keys(study: Keys) -> Iterator[tuple[list[str], Keys | None]]:
    yield ["base"], study["base"]
    named = [([name], study.get(name)) for name in ("models", "corruptions")]
    named += [(["grid", axis], values) for axis, values in study["grid"].items()]
    for path, sets in named:
        if isinstance(sets, dict):
            yield from (([*path, name], keys) for name, keys in sets.items())


def _replaced(level: Keys, path: Sequence[str], value: object) -> Keys:
    name, *rest = path
    return level | {name: _replaced(level[name], rest, value) if rest else value}
