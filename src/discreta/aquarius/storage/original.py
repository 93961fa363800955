"""Importing the file that the original project (JunyiDu2009/AquariusDiffusion) released."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from discreta.aquarius.config import PipelineConfig
from discreta.aquarius.diffusion.guidance import EVERY_TIMESTEP
from discreta.aquarius.encoders.codec import VaeCodec
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.encoders.text import TextEncoder
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.packing import unpack_base3, unpack_base4, unpack_signs
from discreta.aquarius.lowbit.quantizer import Quantized
from discreta.aquarius.networks.unet import UNET, architecture
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.model_file import ModelFile, refuse_diffusers_folder
from discreta.errors import DiscretaError, first_line
from discreta.tensor_file import open_tensors

RELEASED_FILE = "aquarius_ternary_step260000_base3.safetensors"
SETTINGS = {
    "text": {"encoder": "Qwen/Qwen3.5-0.8B", "max_tokens": 32, "normalize": False, "mask": False},
    "latents": {"vae": "stable-diffusion-v1-5/stable-diffusion-v1-5/vae"},
    "diffusion": {"prediction": "x0", "caption_dropout": 0},
    "sampling": {
        "steps": 20,
        "solver": "ddim",
        "guidance_scale": 1,
        "guidance_interval": EVERY_TIMESTEP,
    },
    "height": 512,
    "width": 512,
}
_RENAMES = {
    r"^time_embedding\.0\.": "time_embedding.linear_1.",
    r"^time_embedding\.2\.": "time_embedding.linear_2.",
    r"(attentions\.\d+)\.blocks\.": r"\1.transformer_blocks.",
    r"\.to_out\.(?!0\.)": ".to_out.0.",
}


def import_original(path: Path, out: Path, text_encoder: str | None, vae: str | None) -> ModelFile:
    """Write the pipeline folder `out`. Encoders that are not named are fetched at first use."""
    names = {"text_encoder": ("text encoder", text_encoder), "vae": ("VAE", vae)}
    sources = {part: Source.find(role, name) for part, (role, name) in names.items() if name}
    refuse_diffusers_folder(path, path)
    file = read_original(path)
    encoders = FrozenEncoders(PipelineConfig.model_validate(SETTINGS), sources)
    _try_encoders(encoders, file.blueprint.config)
    encoders.write_folder(file, out)
    return file


def _try_encoders(encoders: FrozenEncoders, unet: Mapping[str, Any]) -> None:
    """Raise unless the encoders that were named load, and fit the UNet."""
    cpu, widths = torch.device("cpu"), {}
    try:
        if source := encoders.sources.get("text_encoder"):
            embeddings, _ = TextEncoder(source, encoders.settings.text, cpu)(["a picture"])
            widths[source] = embeddings.shape[-1], unet["cross_attention_dim"]
        if source := encoders.sources.get("vae"):
            widths[source] = VaeCodec(source).channels, unet["in_channels"]
    except DiscretaError as error:
        raise DiscretaError(
            f"{error}\nThe original's own encoder folders are in a form that only its code reads. "
            "Leave out --text-encoder and --vae, and the stock ones are fetched at first use"
        ) from error
    for source, (found, needed) in widths.items():
        if found != needed:
            raise DiscretaError(
                f"the {source.role} '{source.name}' gives {found} channels, and the UNet takes "
                f"{needed}; name the {source.role} that it was trained with"
            )


def read_original(path: Path) -> ModelFile:
    with open_tensors(path) as source:
        metadata = source.metadata() or {}
        known = metadata.get("format") in ("aquarius-lowbit-1", "aquarius-lowbit-2")
        if not known or metadata.get("packing", "b2") not in ("b3", "b2", "b1"):
            raise DiscretaError(
                f"{path}: its format is {metadata.get('format')!r}. The original's int4 file holds "
                f"a layout for one kind of GPU, and cannot be imported; use {RELEASED_FILE}"
            )
        tensors = {_rename(key): source.get_tensor(key) for key in source.keys()}  # noqa: SIM118
    try:
        return _convert(metadata, tensors)
    except (DiscretaError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise DiscretaError(
            f"{path}: damaged, or not laid out like {RELEASED_FILE}: {first_line(error)}"
        ) from error


def _rename(key: str) -> str:
    for pattern, ours in _RENAMES.items():
        key = re.sub(pattern, ours, key)
    return key


def _convert(metadata: Mapping[str, str], tensors: dict[str, torch.Tensor]) -> ModelFile:
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    shapes |= {_rename(key): torch.Size(s) for key, s in json.loads(metadata["shapes"]).items()}
    mode, group_size = metadata["mode"], int(metadata["group"])
    unpack = unpack_base3 if metadata.get("packing") == "b3" else unpack_base4
    file = ModelFile(Blueprint(UNET, _architecture(shapes), mode, group_size), {})
    for name in [key.removesuffix(".gscale") for key in tensors if key.endswith(".gscale")]:
        packed, shape = tensors.pop(f"{name}.weight"), shapes[f"{name}.weight"]
        is_bits = mode == "binary" and packed.numel() == -(-shape.numel() // 8)
        codes = (unpack_signs if is_bits else unpack)(packed, shape.numel())
        scales = tensors.pop(f"{name}.gscale").half()  # fp32 in aquarius-lowbit-1
        if not scales.isfinite().all():
            raise DiscretaError(f"the scales of {name} are not finite in fp16")
        file.store(name, Quantized(codes, scales, group_size))
    file.tensors.update(tensors)
    file.check()
    return replace(file, training={"step": int(metadata.get("step", 0))})


def _architecture(shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Return the UNet's keywords, which the file does not state, from its tensors' shapes."""

    def count(pattern: str) -> int:
        return len({match[1] for key in shapes if (match := re.match(pattern, key))})

    levels = [f"down_blocks.{level}" for level in range(count(r"down_blocks\.(\d+)\."))]
    text_key = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"
    attends = [f"{level}.attentions.0.norm.weight" in shapes for level in levels]
    return architecture(
        {
            "block_out_channels": [
                shapes[f"{level}.resnets.0.conv1.weight"][0] for level in levels
            ],
            "down_block_types": ["CrossAttnDownBlock2D" if a else "DownBlock2D" for a in attends],
            "layers_per_block": count(r"down_blocks\.0\.resnets\.(\d+)\."),
            "cross_attention_dim": shapes[text_key][1],
            "in_channels": shapes["conv_in.weight"][1],
            "out_channels": shapes["conv_out.weight"][0],
        }
    )
