"""A small latent model on Stable Diffusion's real VAE: the emoji of faces and hearts, at 64 px."""

import argparse
import re
from pathlib import Path

from harness import hardware, seconds

from discreta import aquarius
from discreta.aquarius.data.splits import make_splits
from discreta.devices import resolve_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    emoji = make_splits(aquarius.Config.load("emoji")).train
    pairs = [
        (emoji.images.load(int(row)), name)
        for row, (name,) in zip(emoji.rows, emoji.captions, strict=True)
        if re.search(r"\b(face|heart)\b", name) and ":" not in name
    ]
    settings = {
        "output_dir": Path("runs/aquarius-latent"),
        "latents.vae": "stabilityai/sd-vae-ft-mse",
        "data.image_size": 64,
        "text.max_tokens": 12,
        "train": {"steps": 600, "batch_size": 16, "eval_every": 1000},
        "evaluation.prompts": [name for _, name in pairs[:: len(pairs) // 10][:10]],
    }
    config = aquarius.Config.load(None, parser.parse_args().overrides).with_defaults(settings)
    print(hardware(resolve_device(config.device)))
    took = seconds(lambda: aquarius.train(config, train_data=pairs))
    print(f"{len(pairs)} pictures; caching, training and sampling took {took:.0f} s")


if __name__ == "__main__":
    main()
