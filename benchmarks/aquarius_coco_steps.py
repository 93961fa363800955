"""The COCO recipe from end to end with the 558M UNet: three steps, a checkpoint, a pack, a sample.

The pictures are generated, and the encoders are stand-ins, so this shows that it runs, and no more.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from full_size import write_qwen, write_vae
from harness import memory_mb, seconds
from PIL import Image

from discreta.cli import main as discreta


def write_coco(root: Path) -> None:
    generator = np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True)
    for split, sizes in {
        "train": [(320, 256), (256, 320), (320, 240)],
        "val": [(256, 256)],
    }.items():
        (root / f"{split}2017").mkdir()
        content: dict[str, list] = {"images": [], "annotations": []}
        for number, size in enumerate(sizes):
            pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize(size).save(root / f"{split}2017" / f"{number}.jpg")
            content["images"].append({"id": number, "file_name": f"{number}.jpg"})
            for caption in (f"picture {number}", f"a blur of colours in {split}"):
                content["annotations"].append({"image_id": number, "caption": caption})
        (root / "annotations" / f"captions_{split}2017.json").write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        run, file = root / "run", root / "model.safetensors"
        write_coco(root / "coco")
        settings = [
            f"text.encoder={write_qwen(root / 'qwen')}",
            f"latents.vae={write_vae(root / 'vae')}",
            *(f"data.path={root / 'coco'}", f"output_dir={run}", "evaluation.track_clip=false"),
            *("train.steps=3", "train.batch_size=1", "train.accumulation=1", "sampling.steps=2"),
            *overrides,
        ]
        small = ["--height", "256", "--width", "256"]
        commands = [
            ["train", "--config", "coco", *settings],
            ["pack", str(run), "--out", str(file)],
            ["sample", str(file), "picture 1", "--out", str(root / "samples"), *small],
        ]
        for command in commands:
            print(
                f"{command[0]} took {seconds(lambda c=command: discreta(['aquarius', *c])):.0f} s"
            )
        for path in (*run.glob("checkpoints/*"), file, *root.glob("samples/*")):
            print(f"{path.name}: {path.stat().st_size / 1e6:,.2f} MB")
        print((run / "metrics.jsonl").read_text(), f"peak memory: {memory_mb('VmHWM'):,.0f} MB")


if __name__ == "__main__":
    main()
