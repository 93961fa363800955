"""How long `predict` takes for one image, and how closely onnxruntime follows `Classifier`.

python benchmarks/didicm_shipping.py start COMMIT | onnx IMAGES RUN...
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from harness import interleaved, print_table
from PIL import Image

from discreta.didicm import Classifier
from discreta.didicm.prediction.inference import infer
from discreta.didicm.prediction.onnx_file import export_onnx

ROOT = Path(__file__).resolve().parents[1]


def start(commit: str) -> None:
    """Today's code and the commit's predict with the same models, which the commit trained."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", commit, "src", "configs"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
        for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 64, 64, 3))):
            (folder := Path(scratch, "data", str(n % 2))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{n}.png")

        def command(source: str | Path, *arguments: str) -> None:
            subprocess.run(
                [sys.executable, "-m", "discreta", "didicm", *arguments],
                cwd=scratch,
                env={**os.environ, "PYTHONPATH": str(Path(source, "src"))},
                capture_output=True,
                check=True,
            )

        train, image = ("train", "data.path=data"), "data/0/0.png"
        command(scratch, *train, "train.steps=1", "output_dir=default")
        command(scratch, *train, "train.steps=1", "output_dir=finetune", "--config", "finetune")
        command(ROOT, *train, "data.cache_dir=cache", "output_dir=photos", "--config", "photos")
        sources, runs = {commit: scratch, "today": ROOT}, ("default", "finetune", "photos")
        times = interleaved(
            {
                f"{run}, {name}": partial(command, source, "predict", run, image)
                for run in runs
                for name, source in sources.items()
                if (run, name) != ("photos", commit)
            },
            rounds=3,
        )

    def row(run: str) -> list[str]:
        old, new = times.get(f"{run}, {commit}"), times[f"{run}, today"]
        return [
            run,
            f"{old:.1f} s" if old else "",
            f"{new:.1f} s",
            f"{new / old:.2f}" if old else "",
        ]

    print_table(["Model", commit, "Today", "Ratio"], map(row, runs))


def onnx(images: str, runs: list[str]) -> None:
    def row(run: str) -> list[object]:
        classifier, batches = Classifier.load(run, "cpu"), []
        raw = infer(classifier, images, observe=lambda pixels, _: batches.append(pixels)).probs
        with tempfile.TemporaryDirectory() as scratch:
            export_onnx(classifier, path := Path(scratch, "model.onnx"))
            session = onnxruntime.InferenceSession(path)
        found = np.concatenate([session.run(None, {"pixels": b.numpy()})[0] for b in batches])
        difference = np.abs(found - classifier.calibration.temper(raw)).max()
        return [classifier.config.model.backbone, len(raw), f"{difference:.1e}"]

    print_table(["Backbone", "Images", "Largest difference"], map(row, runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    (part := parts.add_parser("start")).add_argument("commit")
    part.set_defaults(function=start)
    (part := parts.add_parser("onnx")).add_argument("images", help="a folder")
    part.add_argument("runs", nargs="+")
    part.set_defaults(function=onnx)
    options = vars(parser.parse_args())
    options.pop("function")(**options)
