"""Kill training with SIGKILL at random moments, and compare the end with an unbroken run's."""

import argparse
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from discreta.cli import main as discreta
from discreta.tensor_file import checksum
from discreta.training.checkpoints import CHECKPOINT, Checkpoints

SETTINGS = {
    "didicm": [
        *("model.width=8", "augment.mixup=0.2", "augment.rand_augment=rand-m7"),
        "train.early_epochs=0.1",  # so that dropout begins within the run
    ],
    "aquarius": [
        *("model.channels=[32]", "data.image_size=8", "sampling.steps=1"),
        *("evaluation.count=2", "evaluation.backend=dense", "evaluation.prompts=[a red one]"),
    ],
}


def _run(arguments: Sequence[str], prepare: Callable[[], object] | None) -> None:
    multiprocessing.set_start_method("fork", force=True)  # as in a process started from a shell
    if prepare:
        prepare()
    discreta(arguments)


def start(arguments: Sequence[str], prepare: Callable[[], object] | None = None) -> BaseProcess:
    return forked(_run, arguments, prepare)


def forked(function: Callable[..., object], *arguments: object) -> BaseProcess:
    """Call `function` in a process of its own, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    modules = ["discreta.didicm.commands", "discreta.aquarius.commands", "sklearn.datasets", "timm"]
    modules += ["discreta.training.sharded", "transformers.models.bert.modeling_bert"]
    context.set_forkserver_preload(modules)
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def command(model: str, run: Path, steps: int) -> list[str]:
    every = ["train.checkpoint_every=4", "train.log_every=3", f"train.eval_every={steps // 2}"]
    common = [f"output_dir={run}", f"train.steps={steps}", "train.batch_size=8", "train.workers=2"]
    return [model, "train", "device=cpu", *common, *every, *SETTINGS[model]]


def wait_until(condition: Callable[[], object], process: BaseProcess) -> None:
    deadline = time.monotonic() + 120
    while not condition() and process.is_alive():
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError("the run made no progress")
        time.sleep(0.0005)


def outcome(run: Path) -> dict[str, object]:
    checkpoints = Checkpoints(run)
    tensors, progress = CHECKPOINT.read(checkpoints.path(checkpoints.steps()[-1]))
    return {
        "checkpoint": checksum(tensors),
        "progress": progress,
        "log": (run / "metrics.jsonl").read_text(),
    }


def broken_and_unbroken(model: str, kills: int, folder: Path) -> tuple[dict, dict, int]:
    """Return the outcomes of a run that was killed and of one that was not, and the saves cut."""
    steps, run, chance = 12 * kills + 8, folder / "broken", random.Random(0)
    checkpoints, cut_saves = Checkpoints(run), 0

    def saving(after: int) -> bool:
        names = (path.name for path in checkpoints.folder.glob(".step-*.partial"))
        return any(int(name[6:14]) > after for name in names)

    for kill in range(kills):
        reached = max(checkpoints.steps(), default=0)
        process = start(command(model, run, steps))
        wait_until(lambda step=reached: max(checkpoints.steps(), default=0) > step, process)
        if kill % 2:
            wait_until(lambda step=reached: saving(step + 4), process)
        else:
            time.sleep(chance.uniform(0, 0.1))
        process.kill()
        process.join()
        if process.exitcode != -9:
            raise RuntimeError(f"the run ended by itself, with status {process.exitcode}")
        cut_saves += saving(reached + 4)
    for each in (run, folder / "unbroken"):
        process = start(command(model, each, steps))
        process.join()
        if process.exitcode:
            raise RuntimeError(f"the run failed, with status {process.exitcode}")
    return outcome(run), outcome(folder / "unbroken"), cut_saves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    for model in SETTINGS:
        with tempfile.TemporaryDirectory() as scratch:
            broken, unbroken, cut_saves = broken_and_unbroken(model, kills, Path(scratch))
        same = {key: broken[key] == unbroken[key] for key in broken}
        print(f"{model}: {kills} kills, {cut_saves} of them inside a save; identical: {same}")
        if broken != unbroken:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
