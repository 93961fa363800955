"""One model under one condition: its config, the user's own parts, and its runs' folders."""

import copy
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from discreta.callbacks import Callback
from discreta.errors import DiscretaError
from discreta.training.config import RunConfig
from discreta.training.contents import identity_of
from discreta.training.finished_run import checked
from discreta.training.supplied import Supplied

Parts = Mapping[str, Any]
"""Keyword arguments of a model's `train`: networks, functions, data sets and callbacks."""

_NETWORKS = ("network", "backbone")


@dataclass(frozen=True)
class Cell:
    condition: str
    model: str
    config: RunConfig
    parts: Parts

    @classmethod
    def of(cls, condition: str, model: str, config: RunConfig, layers: Sequence[Parts]) -> Self:
        """A later layer's part takes the place of an earlier one's, but callbacks add up."""
        parts = {name: part for layer in layers for name, part in layer.items()}
        given = {name: part for name, part in sorted(parts.items()) if part is not None}
        for name, part in given.items():
            if isinstance(part, str):
                raise DiscretaError(
                    f"{model}: '{name}' is no config key, and cannot be the text '{part}'; "
                    "it takes an object, in a study that is run from Python"
                )
        if callbacks := [c for layer in layers for c in checked(layer.get("callbacks") or ())]:
            given["callbacks"] = callbacks
        return cls(condition, model, config, given)

    def run_config(self, folder: Path, seed: int, lr: float | None) -> RunConfig:
        """Return one run's config. Its folder is named by the values that the study sets."""
        config = self.config.updated({"seed": seed, **({"optimizer.lr": lr} if lr else {})})
        values = config.model_dump_json(exclude_unset=True, exclude={"device", "output_dir"})
        if marks := list(self._marks(seed)):
            values += ascii([self.model, self.condition, *marks])  # two may differ in code alone
        words = re.sub(r"[^a-z0-9]+", "-", f"{self.model} {self.condition}".lower())[:80]
        name = f"{words.strip('-')}-seed{seed}-{hashlib.sha256(values.encode()).hexdigest()[:8]}"
        return config.updated({"output_dir": folder / "runs" / name})

    def _marks(self, seed: int) -> Iterator[object]:
        """Yield what changes a result, although `train` would resume across it."""
        for name, part in self.parts.items():
            if name == "callbacks":
                yield from (identity_of((type(c), vars(c))) for c in part if _can_stop(c))
            elif name in _NETWORKS or isinstance(part, nn.Module):
                yield name, Supplied.of(name, part, seed).weights
            else:
                yield name

    def parts_of_a_run(self) -> Parts:
        """A callback that has stopped one run must meet the next as new, so it is copied."""
        if "callbacks" not in self.parts:
            return self.parts
        callbacks = [copy.deepcopy(c) if _can_stop(c) else c for c in self.parts["callbacks"]]
        return {**self.parts, "callbacks": callbacks}


def _can_stop(callback: Callback) -> bool:
    methods = inspect.getmembers(type(callback), inspect.isfunction)
    sets_it = any("should_stop" in inspect.unwrap(own).__code__.co_names for _, own in methods)
    return sets_it or type(callback).should_stop is not False
