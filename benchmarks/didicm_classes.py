"""Time, peak memory and the longest silence of `didicm train` with many classes.

python benchmarks/didicm_classes.py photos | scratch CLASSES IMAGES_A_CLASS

The images are small patterns, and `photos` gets a tiny random backbone, so that what is measured
is the work that grows with the classes. From scratch, the run takes two steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

BACKBONE = """
import transformers as t
sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=4, image_size=8)
t.Dinov2Model(t.Dinov2Config(**sizes)).save_pretrained("backbone")
"""
KEYS = {
    "photos": ["--config", "photos", "model.backbone=./backbone", "train.batch_size=256"],
    "scratch": ["train.steps=2"],
}


def write_images(root: Path, classes: int, mean: float) -> None:
    generator = np.random.default_rng(0)
    for label in range(classes):
        (folder := root / f"c{label}").mkdir(parents=True)
        count = int(mean * (label + 1)) - int(mean * label)
        pattern = generator.normal(128, 50, (2, 2, 3)).repeat(4, 0).repeat(4, 1)
        for i, pixels in enumerate(generator.normal(pattern, 30, (count, 8, 8, 3))):
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{i}.bmp")


def measure(recipe: str, folder: Path) -> None:
    command = [sys.executable, "-m", "discreta", "didicm", "train", *KEYS[recipe]]
    command += ["data.path=data", "data.image_size=8", "data.cache_dir=cache", "output_dir=run"]
    process = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE)
    times = [time.monotonic()]
    while text := os.read(process.stderr.fileno(), 4096):
        times.append(time.monotonic())
        print(f"{times[-1] - times[0]:5.0f} s  {text.decode().strip()[:200]}", flush=True)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert (folder / "run/report/report.html").exists()
    print(
        f"{usage.ru_utime + usage.ru_stime:.0f} s of the CPU in {times[-1] - times[0]:.0f} s; "
        f"{usage.ru_maxrss / 2**20:.2f} GiB; the longest silence was {np.diff(times).max():.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=KEYS)
    parser.add_argument("classes", type=int)
    parser.add_argument("images", type=float, help="in a class, on average")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        write_images(Path(home, "data"), arguments.classes, arguments.images)
        if arguments.recipe == "photos":
            subprocess.run([sys.executable, "-c", BACKBONE], cwd=home, check=True)
        measure(arguments.recipe, Path(home))
