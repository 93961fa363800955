"""Tiny data sets, configs and models for the tests."""

import json
import os
import resource
import struct
import zlib
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import psutil
import pytest
import torch
from kill_and_resume import start
from PIL import Image

from discreta.training.checkpoints import Checkpoint, Checkpoints

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TINY_UNET = {"block_out_channels": (32, 64), "cross_attention_dim": 32, "layers_per_block": 1}
TINY_DDPM = {
    "sample_size": 8,
    "block_out_channels": (32, 64),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
}
CAPTIONS = {f"p{i}.png": [f"picture {i}, café", f"a {i % 3} thing"] for i in range(6)}


def picture(seed, size=(12, 12), channel=0):
    pixels = np.random.default_rng(seed).integers(60, size=(size[1], size[0], 3), dtype=np.uint8)
    pixels[..., channel % 3] += 180
    return Image.fromarray(pixels)


def write_classes(root, names, each=4):
    """Write class folders, each of one colour. A held-out folder has pictures of its own."""
    held_out = [len(root.name)] if root.name in ("val", "valid", "validation", "test") else []
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(each):
            picture([label, i, *held_out], channel=label).save(root / name / f"{i}.png")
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
        "train.precision": "fp32",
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


def write_png_declaring(path, side):
    """Write a small PNG whose header says that it has `side` x `side` pixels."""
    picture(0).save(path)
    content = bytearray(Path(path).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path(path).write_bytes(content)


def run_process(*arguments, spare_bytes=None):
    """Run a command in a real process, offline; return its exit status and standard error."""
    process = start([str(word) for word in arguments], partial(_confine, spare_bytes))
    process.join(120)
    process.kill()
    return process.exitcode, Path("stderr.txt").read_text()


def _confine(spare_bytes):
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    if spare_bytes:
        torch.set_num_threads(1)  # each thread's stack would count
        most = psutil.Process().memory_info().data + spare_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def _redirect(target):
    if target == "closed pipe":
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
    else:
        writer = os.open(target, os.O_WRONLY)
    os.dup2(writer, 1)


def status_with_output_to(target, *arguments):
    process = start([str(word) for word in arguments], partial(_redirect, target))
    process.join(120)
    process.kill()
    return process.exitcode
