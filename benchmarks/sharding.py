"""Each rank's peak memory in a whole Aquarius run, with and without `train.shard`.

A run builds a ternary DiT, takes two steps on tiny images, saves, evaluates, previews and packs.
On the CPU a rank's peak is that of its own pages, read every 5 ms: the mapped checkpoint is the
system's cache, which ranks share. The second figure counts those pages too.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import hardware, memory_mb, print_table, watch_own_memory
from PIL import Image
from ranks import on_ranks

from discreta.aquarius import Config
from discreta.aquarius.run.workflow import fit
from discreta.data.captioned import Captioned
from discreta.devices import resolve_device
from discreta.training.logs import read_rows

KINDS = ["sharded", "DDP"]
HEADER = ["", "rank", "host MB at the start", "peak MB", "host peak with files", "val_loss"]
SETTINGS = {
    "model": {"family": "dit", "channels": [1024], "heads": 16},
    "text": {"encoder": "seeded", "max_tokens": 8},
    "data": {"image_size": 8},
    "train": {"steps": 2, "workers": 0},
    "sampling": {"steps": 1, "guidance_scale": 1},
    "evaluation": {"prompts": ["noise"], "backend": "dense"},
}


def noise(count: int, seed: int) -> Captioned:
    pixels = np.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    return Captioned.from_dataset([(Image.fromarray(image), "noise") for image in pixels])


def measure(config: Config, results: Path) -> None:
    own = watch_own_memory(0.005)
    fit(config, {"train": noise(16, 0), "validation": noise(2, 1)})
    rank = int(os.environ["RANK"])
    peak = torch.cuda.max_memory_allocated(rank) / 1e6 if config.device == "cuda" else max(own)
    (results / f"{rank}.json").write_text(json.dumps([own[0], peak, memory_mb("VmHWM")]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--blocks", type=int, default=14, help="each has 14.7M parameters")
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    print(hardware(resolve_device(options.device)))
    keys = {"device": options.device, "optimizer.name": options.optimizer}
    keys |= {"model.layers_per_block": options.blocks, "train.batch_size": options.ranks}
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            own = {"train.shard": name == "sharded", "output_dir": run}
            config = Config(**SETTINGS).updated(keys | own)
            if any(on_ranks(options.ranks, measure, config, Path(scratch), seconds=1800)):
                raise SystemExit("a rank failed, perhaps for lack of memory")
            loss = read_rows(run)[-1]["val_loss"]
            rows = []
            for rank in range(options.ranks):
                figures = json.loads(Path(scratch, f"{rank}.json").read_text())
                rows.append([name, rank, *(f"{mb:,.0f}" for mb in figures), f"{loss:.4f}"])
        print_table(HEADER, rows)


if __name__ == "__main__":
    main()
