"""Tiny data sets, configs and models for the tests."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from discreta.training.checkpoints import Checkpoint, Checkpoints

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TINY_UNET = {"block_out_channels": (32, 64), "cross_attention_dim": 32, "layers_per_block": 1}
CAPTIONS = {f"p{i}.png": [f"picture {i}, café", f"a {i % 3} thing"] for i in range(6)}


def picture(seed, size=(12, 12), channel=0):
    pixels = np.random.default_rng(seed).integers(60, size=(size[1], size[0], 3), dtype=np.uint8)
    pixels[..., channel % 3] += 180
    return Image.fromarray(pixels)


def write_classes(root, names, each=4):
    """Write class folders, each of one colour."""
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(each):
            picture([label, i], channel=label).save(root / name / f"{i}.png")
    return root


def write_captioned(root, layout):
    root.mkdir(parents=True, exist_ok=True)
    for i, name in enumerate(CAPTIONS):
        picture(i, channel=i).save(root / name)
    rows = [(name, text) for name, texts in reversed(CAPTIONS.items()) for text in texts]
    if layout == "jsonl":
        lines = (json.dumps({"file_name": name, "text": texts}) for name, texts in CAPTIONS.items())
        (root / "metadata.jsonl").write_text("\n".join(lines))
    elif layout == "csv":
        lines = ["File_Name,Caption", *(f'{name},"{text}"' for name, text in rows)]
        (root / "metadata.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    elif layout == "coco":
        content = {
            "images": [{"id": int(name[1]), "file_name": name} for name in CAPTIONS],
            "annotations": [{"image_id": int(name[1]), "caption": text} for name, text in rows],
        }
        (root / "captions.json").write_text(json.dumps(content))
    elif layout == "txt":
        for name, texts in CAPTIONS.items():
            (root / name).with_suffix(".txt").write_text("\r\n".join(texts), encoding="utf-8-sig")
    return root


def _config(package, own, run, data, keys):
    common = {"device": "cpu", "train.steps": 4, "train.batch_size": 6, "train.workers": 0}
    values = {**common, "output_dir": run, "data.path": data, "data.image_size": 8, **own}
    return package.Config().updated(values).updated(keys or {})


def didicm_config(run, data, keys=None):
    from discreta import didicm

    return _config(didicm, {"model.width": 8}, run, data, keys)


def aquarius_config(run, data, keys=None):
    from discreta import aquarius

    own = {
        "model.channels": [32],
        "text": {"encoder": "seeded", "max_tokens": 8},
        "latents.patch": 2,
        "sampling.steps": 2,
        "evaluation": {"count": 6, "backend": "dense"},
    }
    return _config(aquarius, own, run, data, keys)


def last_checkpoint(run):
    checkpoints = Checkpoints(run)
    return Checkpoint.read(checkpoints.path(checkpoints.steps()[-1]))


def relative_error(found, expected):
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    return float((found - expected).norm() / expected.norm())


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def flip_bit(path, position=-5):
    content = bytearray(path.read_bytes())
    content[position] ^= 4
    path.write_bytes(content)
