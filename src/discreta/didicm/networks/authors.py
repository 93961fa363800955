"""Importing a checkpoint that the authors' code (omerb01/didicm) wrote."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from discreta.didicm.config import PAPER, Config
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
    arguments = content.get("args")
    trained_at = (getattr(arguments, "input_size", None) or [getattr(arguments, "img_size", 0)])[-1]
    size = image_size or trained_at or 224
    model = {"backbone": f"didirn{depths[0]}", "width": len(weights["stem.0.weight"])}
    config = Config(
        model={**model, "conditioning": "all"}, data={"image_size": size, "crop": 0.875}
    ).with_defaults(PAPER)
    network = build_network(config.model, count, size)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise DiscretaError(f"{path}: {' '.join(str(error).split())[:300]}") from error
    return network.eval(), classes or [str(i) for i in range(count)], config


def _read(path: Path) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm stores its arguments
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DiscretaError(
            f"{path}: damaged, or more than weights and arguments: {first_line(error)[:80]}"
        ) from error
    if not isinstance(content, dict):
        raise DiscretaError(f"{path}: not a DiDiRN checkpoint")
    return content
