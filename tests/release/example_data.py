"""The tiny data sets and the VAE that the examples are trained on."""

import json
import struct
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image

NAMES = ["ant", "Bee", "café", "10", "9"]  # any change to the sorting of classes reorders these


def write_data(root):
    _write_classes(root / "folders" / "train", each=50, seed=0)
    _write_classes(root / "folders" / "val", each=3, seed=1)
    _write_classes(root / "classes", each=4, seed=2)
    _write_table(root / "table")
    _write_idx(root / "idx")
    for layout in ("txt", "jsonl", "coco"):
        _write_captioned(root / layout, layout)
    _write_vae(root / "vae")
    _write_study(root / "study.yaml", root / "table")


def _pixels(label, *seed, size=(16, 16)):
    pixels = np.random.default_rng([label, *seed]).integers(200, size=(*size, 3), dtype=np.uint8)
    pixels[3 * label : 3 * label + 3] += 50
    return pixels


def _save(pixels, path: Path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def _write_classes(root, each, seed):
    for label, name in enumerate(NAMES):
        for i in range(each):
            _save(_pixels(label, seed, i), root / name / f"{i}.{'png' if i % 2 else 'jpg'}")


def _write_table(root):
    lines = ["file,label"]
    for i in reversed(range(20)):
        _save(_pixels(i % 5, 3, i, size=(16, 20)), root / "images" / f"{i}.png")
        lines.append(f"images/{i}.png,{NAMES[i % 5]}")
    (root / "labels.csv").write_text("\n".join(lines), encoding="utf-8")


def _write_idx(root):
    root.mkdir()
    for split, count in (("train", 40), ("t10k", 10)):
        labels = np.arange(count, dtype=np.uint8) % 5
        images = np.stack([_pixels(label, count, i)[..., 0] for i, label in enumerate(labels)])
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (root / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())


def _write_captioned(root, layout):
    captions = {f"{i}.png": [f"a {NAMES[i % 5]}", f"picture number {i}"] for i in range(12)}
    for i, name in enumerate(captions):
        _save(_pixels(i % 5, 4, i, size=(16, 24 if i % 3 else 16)), root / name)
    if layout == "txt":
        for name, texts in captions.items():
            (root / name).with_suffix(".txt").write_text("\n".join(texts), encoding="utf-8")
    elif layout == "jsonl":
        rows = (json.dumps({"file_name": name, "text": texts}) for name, texts in captions.items())
        (root / "metadata.jsonl").write_text("\n".join(rows))
    else:
        images = [{"id": i, "file_name": name} for i, name in enumerate(captions)]
        texts = [
            {"image_id": i, "caption": t} for i, both in enumerate(captions.values()) for t in both
        ]
        (root / "captions.json").write_text(json.dumps({"images": images, "annotations": texts}))


def _write_vae(folder):
    torch.manual_seed(0)
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=(8, 8, 8),
        norm_num_groups=4,
    ).save_pretrained(folder)


def _write_study(path, data):
    base = {"data.path": str(data), "device": "cpu", "model.width": 4, "train.steps": 2}
    study = {
        "base": base,
        "grid": {"data.image_size": [8], "augmentation": {"flips": {"augment.flip": True}}},
        "models": {"DiDiCM": None, "plain": {"model.objective": "cross_entropy"}},
        "seeds": [0, 1],
        "learning_rates": [0.001, 0.01],
    }
    path.write_text(json.dumps(study))
