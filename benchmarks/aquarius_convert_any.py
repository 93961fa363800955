"""`convert` on tiny pipelines of each family, with random weights, against plain rounding.

Plain rounding is `conversion.calibration=0 train.steps=0`: the same layers, each weight at its
nearest code. The figures are the PSNR against the teacher, on new prompts and 32 new noises. Each
conversion gets a SIGKILL while it draws, one while it rounds and one while it trains, and is resumed.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from harness import print_table

from discreta import cli
from discreta.files import read_json

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from aquarius import stand_ins

FAMILIES = ["sdxl", "flux", "sd3", "pixart", "dit", "latent_unconditional"]
TAUGHT = product(["a", "two", "old", "my"], ["cat", "sea", "red bus", "boats", "flower"])
PROMPTS = "\n".join(map(" ".join, TAUGHT))
NEW = "evaluation.prompts=[a dog,the sky,a green car,rain]"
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


def figures(family: str, folder: Path, steps: int, keys: list[str]) -> list[str]:
    source, prompts, run = folder / "source", folder / "prompts.txt", folder / "run"
    getattr(stand_ins, family)().save_pretrained(source)
    prompts.write_text(PROMPTS)
    takes_text = (source / "tokenizer").exists()
    text = ["--prompts", str(prompts), NEW, "data.image_size=16"] if takes_text else []
    common = ["aquarius", "convert", str(source), *text, "teacher.steps=4", "evaluation.count=32"]
    plainly = ["conversion.samples=8", "conversion.calibration=0", "train.steps=0"]
    cli.main([*common, *plainly, "--out", str(folder / "plain")])
    training = [f"train.steps={steps}", f"train.checkpoint_every={steps // 2}"]
    words = [*common, "conversion.samples=64", *training, *keys, "--out", str(run)]
    for pattern in KILLED_AFTER:
        kill_after(words, run, pattern)
    cli.main(words)
    subject = ["a dog"] if takes_text else ["0"] * (family == "dit")
    cli.main(["aquarius", "sample", str(run), *subject, "--steps=4", f"--out={folder / 'samples'}"])
    plain, full = (read_json(path / "report" / "metrics.json") for path in (folder / "plain", run))
    found = full["unrelated_psnr"], plain["rounded_psnr"], full["rounded_psnr"]
    return [f"{value:.1f}" for value in (*found, full["student_psnr"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES[:4])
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
