"""Aquarius on Fashion-MNIST at equal steps: the weight modes, or the options of the diffusion."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from harness import hardware, print_table
from PIL import Image

from discreta.aquarius import AquariusPipeline, Config
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.report import write_grid
from discreta.aquarius.evaluation.scoring import prompt_agreement
from discreta.aquarius.run.workflow import fit
from discreta.aquarius.storage.stored import StoredModel
from discreta.devices import resolve_device

RUNS = {
    "modes": {mode: {"model.mode": mode} for mode in ("ternary", "binary", "float")},
    "options": {
        "ternary": {},
        "v": {"diffusion.prediction": "v"},
        "min-snr": {"diffusion.min_snr": 5},
        "unnormalised": {"text.normalize": False},
        "unmasked": {"text.mask": False},
    },
}


def train(config: Config) -> None:
    fit(config)


def evaluate(
    name: str, file: Path, config: Config, options: argparse.Namespace
) -> tuple[list, list]:
    """Return table rows and sample images. Options are a choice, so validation data judges them."""
    device = resolve_device(config.device)
    splits = make_splits(config)
    real, held_out = splits.labelled
    if options.what == "options":
        held_out, real = real.divide(0.1, [0])
    pipeline = AquariusPipeline.from_pretrained(file, "dense", device=device)
    judge = LabelJudge(real, pipeline.settings.height, device)
    scales = options.guidance or sorted({1, pipeline.settings.sampling.guidance_scale})
    rows = []
    for scale in scales:
        found, images = prompt_agreement(
            pipeline, judge, held_out, config, config.evaluation.count, guidance_scale=scale
        )
        shares = (f"{found[key]:.1%}" for key in ("prompt_agreement", "judge_accuracy"))
        size = f"{file.stat().st_size / 1e6:.2f}"
        rows.append([name, f"{scale:g}", *shares, f"{found['frechet_distance']:.1f}", size])
    return rows, [np.asarray(image) for image in images[:10]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(RUNS))
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--out", type=Path, default=Path("runs/aquarius-compare"))
    parser.add_argument("--guidance", nargs="+", type=float, help="by default 1 and the recipe's")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_intermixed_args()
    base = Config.load("fashion_mnist", options.overrides)
    configs = {
        name: base.updated({**keys, "output_dir": options.out / name})
        for name, keys in RUNS[options.what].items()
    }
    threads = max(1, torch.get_num_threads() // options.jobs)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, torch.set_num_threads, (threads,)) as pool:
        list(pool.map(train, configs.values()))
        files = {name: options.out / name / "model" / "unet.safetensors" for name in configs}
        if options.what == "modes":
            name, stored = "ternary after training", StoredModel.open(options.out / "float")
            files[name], configs[name] = options.out / "float-to-ternary.safetensors", base
            stored.parts.write_file(stored.packed("ternary"), files[name])
        jobs = [pool.submit(evaluate, name, files[name], configs[name], options) for name in files]
        results = [job.result() for job in jobs]
    print(hardware(resolve_device(base.device)))
    header = ["", "guidance", "agreement", "judge on real", "Fréchet", "file, MB"]
    print_table(header, (row for rows, _ in results for row in rows))
    images = [Image.fromarray(pixels) for _, samples in results for pixels in samples]
    write_grid(
        options.out / f"{options.what}.png", images, [name for name in files for _ in range(10)]
    )


if __name__ == "__main__":
    main()
