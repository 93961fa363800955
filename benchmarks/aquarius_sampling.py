"""One Fashion-MNIST model under each solver, guidance and backend, and its distilled student."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fashion
import numpy as np
import torch
from harness import hardware, interleaved, print_table

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.storage.stored import StoredModel

UNGUIDED = {"guidance_scale": 1}
SOLVERS: dict[str, dict[str, Any]] = {
    "ddim, 20 steps": {"solver": "ddim", "num_inference_steps": 20, **UNGUIDED},
    "ddim, 8 steps": {"solver": "ddim", **UNGUIDED},
    "dpmpp_2m, 8 steps": UNGUIDED,
    "dpmpp_2m_sde, 8 steps": {"solver": "dpmpp_2m_sde", **UNGUIDED},
    "guidance 2": {"guidance_scale": 2, "guidance_interval": (0, 999)},
    "guidance 3": {"guidance_scale": 3, "guidance_interval": (0, 999)},
    "guidance 3, timesteps 300 to 800": {"guidance_scale": 3, "guidance_interval": (300, 800)},
}


def solvers(options: argparse.Namespace) -> Iterator[list[str]]:
    pipeline = AquariusPipeline.from_pretrained(options.run)
    cases = {name: (pipeline, keys) for name, keys in SOLVERS.items()}
    if options.student:
        cases["student"] = AquariusPipeline.from_pretrained(options.student), {}
    for name in options.only or cases:
        model, keys = cases[name]
        distance, agreement, _ = fashion.score(model, options.split, options.count, **keys)
        yield [name, f"{distance:.1f}", f"{agreement:.1%}"]


def backends(options: argparse.Namespace) -> Iterator[list[str]]:
    stored = StoredModel.open(options.run / "model")
    with tempfile.TemporaryDirectory() as scratch:
        stored.encoders.write_file(stored.file.compacted(), compact := Path(scratch, "compact"))
        load = AquariusPipeline.from_pretrained
        models = {name: load(options.run, name) for name in ("native", "int8")}
        models = {"dense": load(options.run, "dense", dtype=torch.float32), **models}
        models["compact, native"] = load(compact, "native")
        prompt = models["dense"].encode_prompt("a photo of a coat")
        times = interleaved({name: partial(model, prompt) for name, model in models.items()}, 5)
        reference = None
        for name, seed in [*((name, 0) for name in models), ("dense", options.count)]:
            distance, agreement, images = fashion.score(
                models[name], options.split, options.count, seed=seed, **UNGUIDED
            )
            pixels = np.stack(images).astype(float)
            reference = pixels if reference is None else reference
            error = np.median(np.square(pixels - reference).mean((1, 2, 3)))
            psnr = f"{10 * np.log10(255**2 / error):.1f}" if error and not seed else ""
            row = [
                f"{distance:.1f}",
                f"{agreement:.1%}",
                psnr,
                f"{times['dense'] / times[name]:.2f}",
            ]
            yield [f"{name}, other seeds" if seed else name, *row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["solvers", "backends"])
    parser.add_argument("run", type=Path, help="a run of the fashion_mnist recipe")
    parser.add_argument("--student", type=Path, help="a run of `distill` on it")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="of the solvers")
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--count", type=int, default=1000)
    options, header = parser.parse_args(), ["", "Fréchet (not FID)", "prompt agreement"]
    print(hardware(torch.device("cpu")))
    if options.what == "solvers":
        print_table(header, solvers(options))
    else:
        print_table([*header, "median PSNR, dB", "speed-up"], backends(options))


if __name__ == "__main__":
    main()
