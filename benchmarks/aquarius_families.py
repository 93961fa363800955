"""The transformer beside the UNet on Fashion-MNIST, ternary and float, at equal CPU time."""

import argparse
from pathlib import Path

import fashion
import numpy as np
import torch
from aquarius_compare import trained
from harness import hardware, print_table

from discreta.data.captioned import Captioned

FAMILIES = {
    "UNet": {},
    "DiT, flow": {"model.family": "dit", "diffusion.schedule": "flow"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=2, help="of CPU time, for each run")
    parser.add_argument("--side", type=int, default=16)
    parser.add_argument("--modes", nargs="+", default=["ternary", "float"])
    parser.add_argument("--out", type=Path, default=Path("runs/aquarius-families"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(torch.device("cpu")))
    some = fashion.splits()["train"].subset(np.arange(12_000))
    given = {"train": Captioned.from_labels(some, fashion.RECIPE.data.caption_template)}
    rows = []
    shown = []
    for mode in options.modes:
        for name, keys in FAMILIES.items():
            own = {"model.mode": mode, "train.minutes": options.minutes}
            own |= {"data.path": None, "data.image_size": options.side}
            pipeline = trained(options.out / f"{name.split(',')[0]}-{mode}", keys | own, given)
            distance, agreement, images = fashion.score(pipeline, "test", 500, guidance_scale=1)
            file = pipeline.unet.file
            size = sum(tensor.nbytes for tensor in file.tensors.values()) / 1e6
            figures = f"{size:.2f}", file.training["step"], f"{distance:.1f}", f"{agreement:.1%}"
            rows.append([name, mode, *figures])
            shown.append(images[:20])
    print_table(["", "weights", "MB", "steps", "Fréchet (not FID)", "prompt agreement"], rows)
    fashion.write_rows(options.out / "samples.png", shown)


if __name__ == "__main__":
    main()
