"""Importing a checkpoint that the authors' code (omerb01/didicm) wrote."""

import argparse
import re
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import nn

from discreta.console import warn
from discreta.didicm.config import PAPER, Config
from discreta.didicm.diffusion.samplers import EULER_END
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.networks.didirn import STAGES
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, existing

_RENAMES = {
    r"^conv1\.": "stem.0.",
    r"^bn1\.": "stem.1.",
    r"^ff_emb\.mlp\.": "embedding.noise.",
    r"^label_embedder\.": "embedding.label.",
    r"\.skip_connection\.": ".skip.",
    r"\.emb_layers\.1\.": ".shift.",
    r"\.out_layers\.0\.": ".norm.",
    **{rf"\.conv{n + 1}\.": f".convs.{n}.0." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".convs.{n}.1." for n in range(3)},
}
# The authors' arguments, each with our key and our spelling of its values.
_ARGUMENTS: dict[str, tuple[str, dict[str, str]]] = {
    "crop_pct": ("data.crop", {}),
    "interpolation": ("data.interpolation", {}),
    "diffusion_noise": ("diffusion.schedule", {"loglinear": "log_linear"}),
    "diffusion_sampler": ("sampler.method", {}),
    "diffusion_steps": ("sampler.steps", {}),
    "N": ("sampler.particles", {}),
    "mode": ("sampler.label_choice", {"min": "argmin", "max": "argmax", "random": "sample"}),
}


def import_checkpoint(
    file: PathLike, classes: list[str] | None = None, image_size: int | None = None
) -> tuple[nn.Module, list[str], Config]:
    """Return the network in a `.pth.tar` file (averaged, if it can), its classes and config."""
    path = existing(file)
    content = _read(path)
    theirs = content.get("state_dict_ema") or content.get("state_dict") or content
    theirs = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in theirs.items()}
    if not {"label_embedder.weight", "conv1.weight", "fc.weight"} <= theirs.keys():
        raise DiscretaError(f"{path}: not a DiDiRN checkpoint: it lacks a label embedding or stem")
    found = (re.match(r"layer(\d)\.(\d+)\.", key) for key in theirs)
    blocks = sorted({(int(match[1]), int(match[2])) for match in found if match})
    bottleneck = "layer1.0.conv3.weight" in theirs
    depths = [d for d, s in STAGES.items() if sum(s) == len(blocks) and (d >= 50) == bottleneck]
    if not depths:
        raise DiscretaError(f"{path}: no DiDiRN has its {len(blocks)} blocks")
    renames = _RENAMES | {rf"^layer{s}\.{i}\.": f"blocks.{n}." for n, (s, i) in enumerate(blocks)}
    weights = {}
    for key, value in theirs.items():
        for pattern, ours in renames.items():
            key = re.sub(pattern, ours, key)
        weights[key] = value

    count = len(weights["fc.weight"])
    if classes is not None and len(classes) != count:
        raise DiscretaError(f"{path} has {count} classes, and {len(classes)} names were given")
    model = {"backbone": f"didirn{depths[0]}", "width": len(weights["stem.0.weight"])}
    try:
        keys = _settings(content.get("args"), image_size)
        config = Config(model={**model, "conditioning": "all"}).updated(PAPER | keys)
    except DiscretaError as error:
        raise DiscretaError(f"{path}: its stored arguments cannot be honoured: {error}") from None
    network = build_network(config.model, count, keys["data.image_size"])
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise DiscretaError(f"{path}: {textwrap.shorten(str(error), 300)}") from error
    return network.eval(), classes or [str(i) for i in range(count)], config


def _settings(stored: Any, image_size: int | None) -> dict[str, Any]:
    """Return our keys for the arguments of the authors' `train.py`, with timm's defaults."""
    stored = vars(stored) if isinstance(stored, argparse.Namespace) else stored or {}
    theirs = {name: value for name, value in stored.items() if value not in (None, "")}
    theirs |= theirs.get("diffusion_sampler_kwargs", {})
    *_, height, width = theirs.get("input_size", [theirs.get("img_size", 224)] * 2)
    if height != width and not image_size:
        raise DiscretaError(f"its input is {width} x {height}; choose a square with --image-size")
    if theirs.get("crop_mode", "center") != "center":
        raise DiscretaError(f"crop_mode is '{theirs['crop_mode']}', and ours is 'center'")
    keys = {"data.image_size": image_size or width, "data.crop": 0.875, "data.crop_rule": "timm"}
    for name, (key, spellings) in _ARGUMENTS.items():
        if name in theirs:
            keys[key] = spellings.get(theirs[name], theirs[name])
    for name in {"mean", "std"} & theirs.keys():  # one value stands for all channels
        keys[f"data.{name}"] = list(theirs[name]) * (3 if len(theirs[name]) == 1 else 1)
    if keys.get("diffusion.schedule") == "geometric":
        keys["diffusion.sigma_max"] = 1
    if keys.get("sampler.method") == "cl":
        keys.setdefault("sampler.particles", 10)
    if theirs.get("diffusion_eps", EULER_END) != EULER_END:
        warn(f"its sampler ends at t = {theirs['diffusion_eps']:g}, and ours at {EULER_END:g}")
    return keys


def _read(path: Path) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm stores its arguments
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        sentence = first_line(error).partition(". ")[0]
        raise DiscretaError(
            f"{path}: damaged, or more than weights and arguments: {sentence}"
        ) from error
    if not isinstance(content, dict):
        raise DiscretaError(f"{path}: not a DiDiRN checkpoint")
    return content
