"""How near `train.minutes` comes to its budget, and what the rest of a demo adds."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from harness import hardware, print_table, seconds

from discreta.devices import resolve_device
from discreta.training import budget
from discreta.training.logs import read_rows
from discreta.training.loop import Trainer


def measure(model: str, overrides: list[str]) -> list[str]:
    spent = {"timing": 0.0, "loop": 0.0, "aside": 0.0}

    def counted(owner: Any, name: str, key: str) -> Any:
        usual: Callable[..., Any] = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), usual(*arguments)
            spent[key] += time.perf_counter() - start
            return result

        return patch.object(owner, name, call)

    package = import_module(f"discreta.{model}")
    with (
        tempfile.TemporaryDirectory() as run,
        counted(budget, "_seconds_a_step", "timing"),
        counted(Trainer, "_train", "loop"),
        counted(Trainer, "_row", "aside"),
        counted(Trainer, "_save", "aside"),
        counted(Trainer, "_evaluate", "aside"),
    ):
        config = package.Config.load(None, [*overrides, f"output_dir={run}"])
        whole = seconds(partial(package.train, config))
        steps = read_rows(Path(run))[-1]["step"]
    times = [spent["loop"] - spent["aside"], spent["timing"], spent["aside"], whole]
    return [model, f"{steps:,}", *(f"{value:.1f}" for value in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["didicm", "aquarius"])
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    overrides = [f"train.minutes={options.minutes}", f"device={options.device}"]
    rows = [measure(model, overrides) for model in options.models]
    print(hardware(resolve_device(options.device)))
    header = ["steps", "the steps, s", "timing, s", "log, evaluations, checkpoints, s", "in all, s"]
    print_table(["", *header], rows)


if __name__ == "__main__":
    main()
