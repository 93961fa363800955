"""A trained model's images on the 8-bit backends and from the compact file, against dense ones."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import hardware, print_table

from discreta.aquarius import AquariusPipeline, Config
from discreta.aquarius.data.splits import make_splits
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.scoring import prompt_agreement
from discreta.aquarius.storage.stored import StoredModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run on labelled data")
    parser.add_argument("--count", type=int, default=300)
    options, cpu = parser.parse_args(), torch.device("cpu")
    stored = StoredModel.open(options.run / "model")
    config = Config(**stored.file.training["config"])
    real, held_out = make_splits(config).labelled
    judge = LabelJudge(real, stored.parts.settings.height, cpu)
    print(hardware(cpu))
    with tempfile.TemporaryDirectory() as scratch:
        stored.parts.write_file(stored.file.compacted(), compact := Path(scratch, "compact"))
        cases = {
            "dense": (options.run, "dense", 0),
            "dense, other seeds": (options.run, "dense", options.count),
            "native": (options.run, "native", 0),
            "int8": (options.run, "int8", 0),
            "compact file, dense": (compact, "dense", 0),
        }
        rows, reference = [], None
        for name, (path, backend, seed) in cases.items():
            dtype = torch.float32 if backend == "dense" else None
            pipeline = AquariusPipeline.from_pretrained(path, backend, dtype=dtype)
            metrics, images = prompt_agreement(
                pipeline, judge, held_out, config.data, options.count, seed=seed
            )
            pixels, psnr = np.stack(images).astype(float), ""
            if reference is None:
                reference = pixels
            elif not seed:
                error = np.median(np.square(pixels - reference).mean((1, 2, 3)))
                psnr = f"{10 * np.log10(255**2 / error):.1f}"
            rows.append(
                [
                    name,
                    psnr,
                    f"{metrics['prompt_agreement']:.1%}",
                    f"{metrics['frechet_distance']:.1f}",
                ]
            )
    print_table(["", "median PSNR, dB", "prompt agreement", "Fréchet distance"], rows)


if __name__ == "__main__":
    main()
