"""The trainer against a bare loop on the demos, and its memory over ten times their steps."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch
from harness import hardware, memory_mb, print_table
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from discreta.devices import autocast, resolve_device
from discreta.training.loop import Trainer

NEVER = 10**9
TIMED_STEPS = {"didicm": 1500, "aquarius": 350}  # about as long for each


def run_demo(model: str, keys: dict, folder: Path, fit: Callable[[Trainer], None]) -> None:
    """Set a demo up as usual, and call `fit` in place of the trainer's own."""
    config = import_module(f"discreta.{model}").Config().updated({**keys, "output_dir": folder})
    usual, Trainer.fit = Trainer.fit, lambda trainer: fit(trainer, usual)
    try:
        import_module(f"discreta.{model}.run.workflow").fit(config)
    finally:
        Trainer.fit = usual


def overhead(model: str, device: str, folder: Path) -> list[str]:
    """After every 50 steps of the trainer, with its row of the log, a bare loop takes 50."""
    times: dict[str, list[float]] = {"trainer": [], "bare": []}

    def fit(trainer: Trainer, usual: Callable[[Trainer], None]) -> None:
        task, device, write_row = trainer.task, trainer.world.device, trainer._write
        average = AveragedModel(task.model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
        optimizer = torch.optim.AdamW(task.model.parameters(), 1e-4, fused=True)
        marks = [time.perf_counter()]

        def row_then_bare_loop(row: dict) -> None:
            write_row(row)
            marks.append(time.perf_counter())
            for step in range(50):
                batch = task.batches.load(step, task.batches.order.indices(step), slice(None))
                with autocast(device, trainer.dtype):
                    loss = task.loss(task.model, {k: v.to(device) for k, v in batch.items()})
                loss.backward()
                torch.nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                average.update_parameters(task.model)
            loss.item()
            marks.append(time.perf_counter())
            times["trainer"].append(marks[-2] - marks[-3])
            times["bare"].append(marks[-1] - marks[-2])

        trainer._write = row_then_bare_loop
        usual(trainer)

    keys = {"train.steps": TIMED_STEPS[model], "train.eval_every": NEVER, "device": device}
    run_demo(model, keys, folder, fit)
    # The first round warms up, and the last one evaluates.
    ours, bare = (statistics.median(t[1:-1]) * 20 for t in times.values())
    return [model, f"{bare:.1f}", f"{ours:.1f}", f"{ours / bare:.3f}"]


def memory(model: str, device: str, folder: Path) -> list[str]:
    demo_steps = import_module(f"discreta.{model}.config").DEMO["train.steps"]
    readings = []

    def fit(trainer: Trainer, usual: Callable[[Trainer], None]) -> None:
        inspect = trainer.task.inspect
        trainer.task.inspect = lambda history: readings.append(memory_mb()) or inspect(history)
        usual(trainer)

    run_demo(model, {"train.steps": 10 * demo_steps, "device": device}, folder, fit)
    tenth = len(readings) // 10
    peaks = [max(readings[(n - 1) * tenth : n * tenth]) for n in (1, 2, 5, 10)]
    return [f"{model}, {10 * demo_steps:,} steps", *(f"{peak:.0f}" for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--models", nargs="+", default=["didicm", "aquarius"])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print(hardware(resolve_device(options.device)))
    measure, header = {
        "time": (overhead, ["", "bare loop, ms a step", "trainer, ms a step", "ratio"]),
        "memory": (memory, ["resident MB, in the", "1st tenth", "2nd", "5th", "10th"]),
    }[options.what]
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measure(model, options.device, Path(scratch, model)) for model in options.models]
    print_table(header, rows)


if __name__ == "__main__":
    main()
