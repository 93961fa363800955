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
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from harness import print_table
from klein_stand_in import TINY, klein
from PIL import Image

from discreta import cli
from discreta.aquarius.conversion.comparison import psnr
from discreta.aquarius.lowbit.fitting import rounded
from discreta.aquarius.pipeline.stock import denoiser_of, draw, open_stock
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.stock import takes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from aquarius import stand_ins

STAND_INS = ["sdxl", "flux", "sd3", "pixart", "dit", "latent_unconditional"]
FAMILIES = {name: getattr(stand_ins, name) for name in STAND_INS} | {"klein": partial(klein, TINY)}
TAUGHT = product(["a", "two", "old", "my"], ["cat", "sea", "red bus", "boats", "flower"])
PROMPTS = "\n".join(map(" ".join, TAUGHT))
NEW = {"text": ["a dog", "the sky", "a green car", "rain"], "classes": ["0", "1", "2"], None: [""]}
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


def convert(folder: Path, takes_text: bool, steps: int, keys: list[str]) -> None:
    (folder / "prompts.txt").write_text(PROMPTS)
    words = ["aquarius", "convert", f"{folder}/source", "--out", f"{folder}/run"]
    words += ["--prompts", f"{folder}/prompts.txt", "data.image_size=16"] if takes_text else []
    words += [f"teacher.steps={STEPS}", "conversion.samples=64", f"train.steps={steps}"]
    words += [f"train.checkpoint_every={steps // 2}", *keys]
    for pattern in KILLED_AFTER:
        kill_after(words, folder / "run", pattern)
    cli.main(words)


def figures(family: str, folder: Path, steps: int, keys: list[str]) -> list[str]:
    pipeline, run = FAMILIES[family](), folder / "run"
    pipeline.save_pretrained(folder / "source")
    kind = takes(type(pipeline))
    convert(folder, kind == "text", steps, keys)
    prompts = list(islice(cycle(NEW[kind]), 32))
    subject = prompts[:1] if kind else []
    cli.main(["aquarius", "sample", str(run), *subject, f"--steps={STEPS}", f"--out={folder}/new"])

    def pictures(pipeline: Any) -> list[Image.Image]:
        return draw(pipeline, prompts, range(32), num_inference_steps=STEPS, height=16, width=16)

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
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=STAND_INS[:4])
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
