"""The tiny data sets that the examples are trained on."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ["ant", "Bee", "café", "10", "9"]  # any change to the sorting of classes reorders these

SCRIPT = """
import sys

import numpy as np
import torch
from discreta import didicm


class Stripes(torch.utils.data.Dataset):
    classes = ["top", "middle", "bottom"]

    def __len__(self):
        return 30

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(200, size=(12, 20, 3), dtype=np.uint8)
        pixels[4 * (index % 3) :][:4] += 50
        return pixels, index % 3


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pixels = torch.nn.Linear(3 * 16 * 16, 3)
        self.label = torch.nn.Embedding(3, 3)

    def forward(self, images, label, total_noise):
        return self.pixels(images.flatten(1)).tanh() + self.label(label) * total_noise[:, None]


if __name__ == "__main__":
    torch.manual_seed(0)
    config = didicm.Config(device="cpu", data={"image_size": 16}, train={"steps": 3})
    didicm.train(config, train_data=Stripes(), network=Network() if "network" in sys.argv else None)
"""


def write_data():
    root = Path.cwd()
    _write_classes(root / "folders" / "train", each=50, seed=0)
    _write_classes(root / "folders" / "val", each=3, seed=1)
    _write_classes(root / "classes", each=4, seed=2)
    _write_table(root / "table")
    _write_idx(root / "idx")
    for layout in ("txt", "jsonl", "coco"):
        _write_captioned(root / layout, layout)
    _write_classes(root / "wide", each=4, seed=5, size=(16, 48))
    _write_classes(root / "unequal", each=[60, 25, 12, 8, 6], seed=6)
    _write_copies(root / "copies")
    _write_spellings(root / "spellings")
    _write_16_bits(root / "16-bit")
    _write_messy(root / "messy")
    _write_long_captions(root / "long")
    (root / "prompts.txt").write_text("a red bus\na sleeping cat\n")
    (root / "script.py").write_text(SCRIPT)
    _write_study(root / "study.yaml", root / "table")


def _pixels(label, *seed, size=(16, 16)):
    pixels = np.random.default_rng([label, *seed]).integers(200, size=(*size, 3), dtype=np.uint8)
    pixels[3 * label : 3 * label + 3] += 50
    return pixels


def _save(pixels, path: Path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def _write_classes(root, each, seed, size=(16, 16)):
    for label, count in enumerate(np.broadcast_to(each, len(NAMES))):
        for i in range(count):
            name = f"{i}.{'png' if i % 2 else 'jpg'}"
            _save(_pixels(label, seed, i, size=size), root / NAMES[label] / name)


def _photo(label, *seed, size=(48, 48)):
    """Return a smooth picture, which is still itself after resizing, in the tint of its class."""
    coarse = np.random.default_rng([label, *seed]).integers(130, size=(6, 6, 3), dtype=np.uint8)
    coarse[..., label] += 120
    return np.asarray(Image.fromarray(coarse).resize(size))


def _write_copies(root):
    """Write each image as it is, mirrored and resized, and some again as test images."""
    for label, name in enumerate(NAMES[:3]):
        for i in range(6):
            _save(_photo(label, i), root / "train" / name / f"{i}.png")
            _save(_photo(label, i)[:, ::-1], root / "train" / name / f"{i}-mirrored.png")
            _save(_photo(label, i, size=(32, 32)), root / "train" / name / f"{i}-small.jpg")
        for i in (0, 6):
            _save(_photo(label, i), root / "test" / name / f"{i}.png")


def _write_messy(root):
    """Write wide photos in unequal classes, with wrong labels, copies, and copies in `test`."""
    for label, count in enumerate([30, 14, 8]):
        folder = root / "train" / NAMES[label]
        for i in range(count):
            _save(_photo((label + (i % 7 == 6)) % 3, 7, i, size=(64, 32)), folder / f"{i}.png")
        _save(_photo(label, 7, 1, size=(64, 32)), folder / "copy.jpg")
        for i in (0, 50, 51):
            _save(_photo(label, 7, i, size=(64, 32)), root / "test" / NAMES[label] / f"{i}.png")


def _write_spellings(root):
    labels = ["Cat", "cat", "1", "1.0", "dog"] * 4
    for i in range(len(labels)):
        _save(_pixels(i % 5, 8, i), root / f"{i}.png")
    rows = [f"{i}.png,{label}" for i, label in enumerate(labels)]
    (root / "labels.csv").write_text("\n".join(["file,label", *rows]))


def _write_16_bits(root):
    """Write colour PNGs of 16 bits with values of 12, which Pillow cannot write."""

    def chunk(content):
        length, check = len(content) - 4, zlib.crc32(content)
        return struct.pack(">I", length) + content + struct.pack(">I", check)

    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    for label, name in enumerate(NAMES[:3]):
        (root / name).mkdir(parents=True)
        for i in range(6):
            values = (_pixels(label, 9, i).astype(int) * 16 + i).astype(">u2")
            rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
            chunks = b"".join(map(chunk, (header, rows, b"IEND")))
            (root / name / f"{i}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def _write_long_captions(root):
    """Write captions of over 40 words that differ at the end alone."""
    for i in range(12):
        _save(_pixels(i % 5, 10, i), root / f"{i}.png")
        (root / f"{i}.txt").write_text("a picture " * 20 + f"number {i}")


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
