"""Generated folders of 1,000 classes: the start-up as files grow, and the ImageNet recipes."""

import argparse
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import hardware, in_new_process, memory_mb, print_table, seconds
from PIL import Image

from discreta import didicm
from discreta.didicm.run.task import ClassifierTask
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows


class FirstStepError(Exception):
    """Ends a run as its first loss is asked for."""


def write_classes(root: Path, count: int, side: int, classes: int = 1000) -> Path:
    """Write `count` JPEG files with ImageNet's names; those of a class are links to one file."""
    generator = np.random.default_rng(0)
    for label in range(classes):
        (folder := root / f"n{label:08d}").mkdir(parents=True)
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((side, side)).save(encoded := io.BytesIO(), "JPEG")
        (first := folder / f"{folder.name}_0.JPEG").write_bytes(encoded.getvalue())
        for number in range(1, count // classes):
            os.link(first, folder / f"{folder.name}_{number}.JPEG")
    return root


def start_up(data: Path) -> tuple[float, float]:
    def stop(*_: object) -> None:
        raise FirstStepError

    ClassifierTask.loss = stop
    torch.optim.AdamW([torch.zeros(1)])  # imports a second's worth of torch, whatever the data
    start, before = time.perf_counter(), memory_mb()
    try:
        fit(didicm.Config(data={"path": data}, output_dir=f"{data}-run", device="cpu"))
    except FirstStepError:
        return time.perf_counter() - start, memory_mb("VmHWM") - before
    raise RuntimeError("training never asked for a loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["files", "imagenet"])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    print(hardware(torch.device("cpu")))
    with tempfile.TemporaryDirectory() as scratch:
        root, rows = Path(scratch), []
        if options.what == "files":
            for count in (20_000, 200_000):
                data = write_classes(root / str(count), count, 32)
                wait, memory = in_new_process(start_up, data)
                names = sum(8 + sys.getsizeof(str(path)) for path in data.glob("*/*")) / 1e6
                rows.append([f"{count:,}", f"{wait:.1f}", f"{memory:.1f}", f"{names:.1f}"])
            print_table(
                ["files", "to the first step, s", "added peak, MB", "a list of the paths, MB"], rows
            )
            return
        write_classes(root / "data" / "train", 2000, 256)
        write_classes(root / "data" / "val", 2, 256, classes=2)
        for recipe in ("imagenet_strong", "imagenet_weak"):
            settings = [f"data.path={root / 'data'}", f"output_dir={root / recipe}"]
            settings += ["train.steps=3", "train.batch_size=4", "train.log_every=1"]
            config = didicm.Config.load(recipe, [*settings, *options.overrides])
            took = seconds(lambda config=config: fit(config))
            losses = ", ".join(f"{row['loss']:.3g}" for row in read_rows(root / recipe))
            rows.append([recipe, losses, f"{took:.0f}"])
        print_table(["recipe", "losses", "whole run, s"], rows)


if __name__ == "__main__":
    main()
