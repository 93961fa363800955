"""The paper's comparison, at the largest scale that fits a budget: `make test-cuda-paper`.

The first call times each model, and writes a study to OUT/study.yaml. That call and each later one
then go on with the study, until it is done or they get Ctrl-C.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import digits

from discreta import Callback
from discreta.callbacks import Row
from discreta.didicm import Config
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.study import Study
from discreta.didicm.run.workflow import fit
from discreta.errors import DiscretaError, StoppedError
from discreta.startup import granted_cores
from discreta.studies.running import print_study

DEPTHS = (50, 18)
FEWEST_EPOCHS = 100  # the paper's gains come late, so a shallower network goes before fewer epochs
MOST_SEEDS = 3
TRAINING_SHARE = 0.75  # of the budget; the rest is for starting, timing, validating and scoring
EVALUATIONS = 10
TIMED_STEPS = 20


class _Timed(Exception):
    """Ends a trial at once, without the evaluation that follows a stop."""


@dataclass
class _Stopwatch(Callback):
    """A row of the log waits for the GPU. The steps up to the first row warm up."""

    times: list[float] = field(default_factory=list)

    def on_log(self, row: Row) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 2:
            raise _Timed


def seconds_a_step(config: Config) -> float:
    watch = _Stopwatch()
    never = dict.fromkeys(("steps", "eval_every", "checkpoint_every"), 1000 * TIMED_STEPS)
    trial = config.updated({"train": {**never, "log_every": TIMED_STEPS}})
    with tempfile.TemporaryDirectory() as folder, suppress(_Timed):
        fit(trial.updated({"output_dir": folder}), callbacks=[watch])
    return (watch.times[1] - watch.times[0]) / TIMED_STEPS


def at_depth(study: Study, depth: int) -> Study:
    families = {cell.model: cell.config.model.backbone.rstrip(digits) for cell in study.cells()}
    keys = {f"models.{name}.model.backbone": f"{own}{depth}" for name, own in families.items()}
    return study.updated(keys)


def fitted(
    recipe: Study, keys: Sequence[str], seconds: float, pace: Callable[[Config], float]
) -> Study:
    """Return the study at the depth, epochs and seeds that fit. The user's `keys` come first."""
    config = next(Study.of(recipe, keys).cells()).config
    steps_an_epoch = len(make_plan(config).splits.train) / config.train.batch_size
    for depth in DEPTHS:
        study = Study.of(at_depth(recipe, depth), keys)
        an_epoch = steps_an_epoch * sum(pace(cell.config) for cell in study.cells())
        affordable = int(TRAINING_SHARE * seconds / an_epoch)
        print(f"at depth {depth}, an epoch of all models takes {an_epoch:.3g} s; {affordable} fit")
        if affordable >= FEWEST_EPOCHS:
            break
    if not affordable:
        raise DiscretaError("not one epoch fits; give more --minutes, or smaller data")
    most = config.train.epochs or affordable
    epochs = min(affordable, most)
    between = math.ceil(epochs * steps_an_epoch / EVALUATIONS)
    own = {
        "train": {"epochs": epochs, "eval_every": between, "checkpoint_every": between},
        "optimizer.warmup_epochs": min(config.optimizer.warmup_epochs or 0, epochs / 20),
    }
    seeds = list(range(min(int(affordable / epochs), MOST_SEEDS)))
    return Study.of(study.updated({"base": own, "seeds": seeds}), keys)


def piece(options: argparse.Namespace) -> None:
    file = options.out / "study.yaml"
    asked = f"# Fitted to {options.minutes:g} minutes for {[str(options.data), *options.keys]!a}\n"
    if not file.exists():
        workers = min(16, granted_cores() - 1)
        base = {"device": "cuda", "data.path": str(options.data), "train.workers": workers}
        recipe = Study.of("study_low_resolution", {"output_dir": str(options.out), "base": base})
        study = fitted(recipe, options.keys, 60 * options.minutes, seconds_a_step)
        options.out.mkdir(parents=True, exist_ok=True)
        file.write_text(asked + study.to_yaml())
    elif not file.read_text().startswith(asked):
        raise DiscretaError(f"{file} is for other arguments; repeat those, or choose another --out")
    study = Study.load(file)
    for cell in study.cells():
        model, train = cell.config.model, cell.config.train
        print(f"{cell.model}: {model.backbone}, {train.epochs:g} epochs, seeds {study.seeds}")
    print_study(study)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).expanduser().resolve())
    parser.add_argument("keys", nargs="*", help="the study's, as in base.data.image_size=14")
    parser.add_argument("--minutes", type=float, default=30, help="of all the pieces together")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-paper"))
    try:
        piece(parser.parse_intermixed_args(arguments))
    except (KeyboardInterrupt, StoppedError):
        print("this piece is over, and the study is not; the same command goes on with it")
    except DiscretaError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
