"""`convert` on tiny pipelines of each family, with random weights, against plain rounding.

Plain rounding is `conversion.calibration=0 train.steps=0`: the same layers, each weight at its
nearest code. The figures are the PSNR against the teacher over 32 new noises.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import print_table

from discreta.aquarius.conversion.request import Request
from discreta.aquarius.conversion.workflow import convert
from discreta.files import read_json

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from aquarius import stand_ins

FAMILIES = ["sdxl", "flux", "sd3", "pixart", "flux2_klein", "dit", "latent_unconditional"]
TAUGHT = ["a cat", "the sea", "a red bus", "two old boats", "snow", "a yellow flower"]
NEW = "evaluation.prompts=[a dog,the sky,a green car,rain]"


def figures(family: str, folder: Path, steps: int, keys: list[str]) -> list[str]:
    source, prompts = folder / "source", folder / "prompts.txt"
    getattr(stand_ins, family)().save_pretrained(source)
    prompts.write_text("\n".join(TAUGHT))
    takes_text = (source / "tokenizer").exists()
    keys = ["teacher.steps=4", "evaluation.count=32", *keys]
    keys += [NEW, "data.image_size=16"] if takes_text else []

    def metrics(name: str, *more: str) -> dict[str, float]:
        request = Request.check(str(source), prompts if takes_text else None, None, [*keys, *more])
        convert(request, folder / name)
        return read_json(folder / name / "report" / "metrics.json")

    plain = metrics("plain", "conversion.samples=8", "conversion.calibration=0", "train.steps=0")
    full = metrics("full", "conversion.samples=64", f"train.steps={steps}")
    found = full["unrelated_psnr"], plain["rounded_psnr"], full["rounded_psnr"]
    return [f"{value:.1f}" for value in (*found, full["student_psnr"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("keys", nargs="*", metavar="key=value")
    options = parser.parse_args()
    rows = []
    for family in options.families:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append([family, *figures(family, Path(scratch), options.steps, options.keys)])
    print_table(["", "unrelated, dB", "plain rounding", "rounded", "trained"], rows)


if __name__ == "__main__":
    main()
