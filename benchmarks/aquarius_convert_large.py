"""FLUX.2 klein's denoiser at full size, with random weights, through `convert`'s plain rounding.

The encoders are tiny and the pictures have 16 px, so the memory is that of the weights and the
scan. It writes up to 26 GB in FOLDER.
"""

import argparse
import time
from pathlib import Path

import torch
from harness import hardware, print_table, watch_own_memory
from klein_files import write_source
from klein_stand_in import FULL_SIZE, TINY

from discreta import cli
from discreta.aquarius.lowbit.backends import total_memory
from discreta.files import read_json

SIZES = TINY | {
    "transformer": FULL_SIZE["transformer"] | {"in_channels": 16, "joint_attention_dim": 96}
}
KEYS = [
    *("conversion.samples=2", "conversion.calibration=0", "teacher.steps=1", "data.image_size=16"),
    *("evaluation.count=2", "train.steps=0", "device=cpu"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    source, prompts, run = (folder / name for name in ("source", "prompts.txt", "run"))
    write_source(source, SIZES, "float")
    prompts.write_text("a cat")
    held = watch_own_memory(0.05)
    cli.main(
        ["aquarius", "convert", *map(str, (source, "--prompts", prompts, "--out", run)), *KEYS]
    )
    cpu = torch.device("cpu")
    metrics = read_json(run / "report" / "metrics.json")
    sizes = total_memory(cpu), max(held) * 1e6, metrics["file_bytes"]
    print(hardware(cpu))
    print_table(
        ["CPU minutes", "The machine's memory, GB", "Peak held, GB", "File, GB"],
        [[f"{time.process_time() / 60:.0f}", *(f"{size / 1e9:.2f}" for size in sizes)]],
    )


if __name__ == "__main__":
    main()
