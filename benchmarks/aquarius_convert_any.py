"""`convert` on tiny pipelines of each family, with random weights, against plain rounding.

Plain rounding takes the same layers, and gives each group the codes and the scale that are nearest
to its weights. The figures are the PSNR against the teacher, on new prompts and 32 new noises. Each
conversion gets a SIGKILL while it draws, while it rounds and while it trains, and is resumed.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

from harness import print_table
from PIL import Image

from discreta import cli
from discreta.aquarius.conversion.comparison import psnr
from discreta.aquarius.lowbit.fitting import rounded
from discreta.aquarius.pipeline.stock import denoiser_of, draw, open_stock
from discreta.aquarius.storage.model_file import ModelFile

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from aquarius import stand_ins

FAMILIES = ["sdxl", "flux", "sd3", "pixart"]
TAUGHT = product(["a", "two", "old", "my"], ["cat", "sea", "red bus", "boats", "flower"])
PROMPTS = "\n".join(map(" ".join, TAUGHT))
NEW = ["a dog", "the sky", "a green car", "rain"]
STEPS = 4
KILLED_AFTER = ["teacher/calls/0000008.*", "teacher/blocks/00009.*", "checkpoints/step-*"]


def kill_after(words: list[str], run: Path, pattern: str) -> None:
    """Run a command until it has written a file that fits `pattern`."""
    process = multiprocessing.get_context("forkserver").Process(target=cli.main, args=[words])
    process.start()
    while not any(run.glob(pattern)) and process.is_alive():
        time.sleep(0.05)
    process.kill()
    process.join()
    if process.exitcode != -9:
        sys.exit(f"the conversion ended with status {process.exitcode} before it could be killed")


def convert(folder: Path, steps: int, keys: list[str]) -> None:
    (folder / "prompts.txt").write_text(PROMPTS)
    words = ["aquarius", "convert", f"{folder}/source", "--out", f"{folder}/run"]
    words += ["--prompts", f"{folder}/prompts.txt", "data.image_size=16"]
    words += [f"teacher.steps={STEPS}", "conversion.samples=64", f"train.steps={steps}"]
    words += [f"train.checkpoint_every={steps // 2}", *keys]
    for pattern in KILLED_AFTER:
        kill_after(words, folder / "run", pattern)
    cli.main(words)


def figures(family: str, folder: Path, steps: int, keys: list[str]) -> list[str]:
    pipeline, run = getattr(stand_ins, family)(), folder / "run"
    pipeline.save_pretrained(folder / "source")
    convert(folder, steps, keys)
    cli.main(["aquarius", "sample", str(run), NEW[0], f"--steps={STEPS}", f"--out={folder}/new"])

    def pictures(pipeline: Any) -> list[Image.Image]:
        return draw(pipeline, NEW * 8, range(32), num_inference_steps=STEPS, height=16, width=16)

    wanted, denoiser = pictures(pipeline), denoiser_of(pipeline)
    fitted = ModelFile.read(run / "teacher" / "rounded.safetensors")
    for layer in fitted.blueprint.low_bit(denoiser).values():
        layer.weight.data = rounded(layer.weight, "ternary", 128).dequantize()
    stages = [wanted[1:] + wanted[:1], pictures(pipeline)]
    denoiser.load_state_dict(fitted.dense_weights())
    stages += [pictures(pipeline), pictures(open_stock(run))]
    return [f"{psnr(found, wanted):.1f}" for found in stages]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("keys", nargs="*", metavar="key=value")
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["discreta.aquarius.commands"])
    rows = []
    for family in options.families:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append([family, *figures(family, Path(scratch), options.steps, options.keys)])
    print_table(["", "unrelated, dB", "plain rounding", "rounded", "trained"], rows)


if __name__ == "__main__":
    main()
