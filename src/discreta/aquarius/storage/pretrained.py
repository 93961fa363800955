"""A pipeline of diffusers that a model of Aquarius can reproduce: DDPM, or Stable Diffusion."""

import hashlib
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from discreta.aquarius.config import PipelineConfig
from discreta.aquarius.diffusion.guidance import EVERY_TIMESTEP
from discreta.aquarius.encoders.safety import save_checker
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.schedulers import read_process
from discreta.aquarius.storage.stock import StockPipeline
from discreta.errors import DiscretaError
from discreta.files import read_json
from discreta.hub import is_hub_id

_UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")
_STABLE_DIFFUSION = ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline")
_UNET_NEEDS = {
    "num_class_embeds": None,
    "class_embed_type": None,
    "addition_embed_type": None,
    "time_cond_proj_dim": None,
    "time_embedding_type": "positional",
}
_SAMPLING_STEPS = 20
_STABLE_DIFFUSION_GUIDANCE = 7.5


def public_source(source: StockPipeline) -> str:
    """Return the name by which a model file, which holds no path, knows its source."""
    return source.name if is_hub_id(source.name) else Path(source.name).name


def digest_of(source: StockPipeline) -> str:
    """Return what changes with the pipeline's contents. On the hub, that is its commit."""
    if is_hub_id(source.name):
        return source.folder.parts[-source.name.count("/")]
    digest = hashlib.sha256(str(sorted(source.index.items())).encode())
    for part in source.parts:
        for file in sorted(source.files(part)):
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:16]


def diffusion_of(source: StockPipeline) -> dict[str, Any] | None:
    """Return the keys of `diffusion` that state the scheduler's process, if any can."""
    if "scheduler" not in source.parts:
        return None
    files = [file for file in source.files("scheduler") if file.name == "scheduler_config.json"]
    try:
        config = read_json(files[0]) if files else {}
        keys = read_process(source.index["scheduler"][-1], config, source.kind.__name__)
    except DiscretaError:
        return None
    return keys | {"clip": False} if source.takes else keys  # Stable Diffusion turns clipping off


def fits_aquarius(source: StockPipeline) -> bool:
    """Whether our own pipeline draws what this one does. No weight is read."""
    if source.kind.__name__ not in _UNCONDITIONAL + _STABLE_DIFFUSION:
        return False
    unet = source.blueprint().config
    channels = {unet.get(f"{end}_channels", 4 if source.takes else 3) for end in ("in", "out")}
    return bool(
        all(unet.get(key, value) == value for key, value in _UNET_NEEDS.items())
        and (len(channels) == 1 if source.takes else channels in ({1}, {3}))
        and _side(unet)
        and diffusion_of(source)
    )


def write_as_aquarius(source: StockPipeline, folder: Path) -> None:
    """Write a model folder, with the UNet in 16 bits and copies of the other parts."""
    pipeline = source.load(torch.device("cpu"), torch.float32)
    side = _side(pipeline.unet.config)
    assert side is not None
    sources = {}
    text: dict[str, Any] = {"encoder": None, "max_tokens": 1}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if source.takes:
            side *= pipeline.vae_scale_factor
            sources = _saved_parts(pipeline, Path(scratch))
            is_masked = getattr(pipeline.text_encoder.config, "use_attention_mask", False)
            text = {"tokens": pipeline.tokenizer.model_max_length, "encoder_mask": is_masked}
        sections = {
            "text": text | {"normalize": False, "mask": False},
            "latents": {"patch": 1, "grey": pipeline.unet.config.in_channels == 1},
            "diffusion": diffusion_of(source),
            "sampling": {
                "steps": _SAMPLING_STEPS,
                "guidance_scale": _STABLE_DIFFUSION_GUIDANCE if source.takes else 1,
                "guidance_interval": EVERY_TIMESTEP,
            },
        }
        settings = PipelineConfig.model_validate({**sections, "height": side, "width": side})
        file = ModelFile.from_unet(pipeline.unet)
        file = replace(file, training={"source": public_source(source)})
        FrozenEncoders(settings, sources).write_folder(file, folder)


def _side(unet: Mapping[str, Any]) -> int | None:
    """Return the side of the UNet's samples, if they are square."""
    size = unet.get("sample_size")
    sides = set(size) if isinstance(size, list | tuple) else {size}
    return sides.pop() if len(sides) == 1 else None


def _saved_parts(pipeline: Any, folder: Path) -> dict[str, Source]:
    pipeline.text_encoder.save_pretrained(folder / "text")
    pipeline.tokenizer.save_pretrained(folder / "text")
    pipeline.vae.save_pretrained(folder / "vae")
    sources = {
        "text_encoder": Source.find("text encoder", str(folder / "text")),
        "vae": Source.find("VAE", str(folder / "vae")),
    }
    if pipeline.safety_checker is not None:
        save_checker(pipeline.safety_checker, pipeline.feature_extractor, folder / "safety")
        sources["safety_checker"] = Source.find("safety checker", str(folder / "safety"))
    return sources
