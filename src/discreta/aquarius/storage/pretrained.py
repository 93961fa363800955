"""A pretrained pipeline of diffusers, written as a full-precision model of ours."""

import hashlib
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import diffusers

from discreta.aquarius.config import PipelineConfig
from discreta.aquarius.diffusion.guidance import EVERY_TIMESTEP
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.schedulers import read_process
from discreta.errors import DiscretaError
from discreta.files import read_json
from discreta.hub import explanation, is_hub_id

INDEX = "model_index.json"
_UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")
_STABLE_DIFFUSION = ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline")
_PARTS = ("unet", "scheduler", "vae", "text_encoder", "tokenizer")
_READ = re.compile(r"[^.].*\.(json|safetensors|bin)|merges\.txt")
_VARIANTS = (None, "fp16", "bf16")
_UNET_NEEDS = {
    "num_class_embeds": None,
    "class_embed_type": None,
    "addition_embed_type": None,
    "time_cond_proj_dim": None,
    "time_embedding_type": "positional",
}
_SAMPLING_STEPS = 20
_STABLE_DIFFUSION_GUIDANCE = 7.5


@dataclass(frozen=True)
class Pretrained:
    """A pipeline that can be converted, as far as its configs tell. No weight has been read."""

    name: str
    kind: str
    diffusion: dict[str, Any]
    folder: Path
    """The pipeline itself, or the snapshot of its configs from the hub."""

    @classmethod
    def check(cls, name: str, folder: Path) -> Self:
        """`folder` holds the pipeline's JSON files, if nothing else."""
        index = read_json(folder / INDEX)
        kind = index.get("_class_name") if isinstance(index, dict) else None
        try:
            if kind not in _UNCONDITIONAL + _STABLE_DIFFUSION:
                raise DiscretaError("it takes DDPM pipelines, and Stable Diffusion 1.x and 2.x")
            _check_unet(_config(folder, "unet", "config.json"), kind in _UNCONDITIONAL)
            scheduler = _config(folder, "scheduler", "scheduler_config.json")
            named = index.get("scheduler")  # which is the class that diffusers builds
            diffusion = read_process(str(named[-1] if named else None), scheduler, str(kind))
            if kind in _STABLE_DIFFUSION:  # its pipelines turn clipping off
                diffusion["clip"] = False
            return cls(name, str(kind), diffusion, folder)
        except DiscretaError as error:
            raise DiscretaError(f"{name}: convert cannot take this {kind}: {error}") from None

    @property
    def takes_text(self) -> bool:
        return self.kind in _STABLE_DIFFUSION

    def digest(self) -> str:
        """Return what changes with the pipeline's contents. On the hub, that is its commit."""
        if is_hub_id(self.name):
            return self.folder.parts[-self.name.count("/")]
        parts = [self.folder / part for part in _PARTS if (self.folder / part).is_dir()]
        files = [file for part in parts for file in part.iterdir()]
        if not (self.folder / "unet").is_dir():
            files += self.folder.iterdir()
        digest = hashlib.sha256()
        for file in sorted([self.folder / INDEX, *files]):
            if _READ.fullmatch(file.name) and file.is_file():
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
        return digest.hexdigest()[:16]

    def write(self, folder: Path) -> None:
        """Write a model folder, with the UNet in 16 bits and copies of the encoders."""
        pipeline = self._load()
        side, sources = _side(pipeline.unet.config), {}
        text: dict[str, Any] = {"encoder": None, "max_tokens": 1}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if self.takes_text:
                side *= pipeline.vae_scale_factor
                sources = _saved_encoders(pipeline, Path(scratch))
                is_masked = getattr(pipeline.text_encoder.config, "use_attention_mask", False)
                tokens = pipeline.tokenizer.model_max_length
                text = {"tokens": tokens, "encoder_mask": is_masked}
            guidance = _STABLE_DIFFUSION_GUIDANCE if self.takes_text else 1
            sections = {
                "text": text | {"normalize": False, "mask": False},
                "latents": {"patch": 1, "grey": pipeline.unet.config.in_channels == 1},
                "diffusion": self.diffusion,
                "sampling": {
                    "steps": _SAMPLING_STEPS,
                    "guidance_scale": guidance,
                    "guidance_interval": EVERY_TIMESTEP,
                },
            }
            settings = PipelineConfig.model_validate({**sections, "height": side, "width": side})
            source = self.name if is_hub_id(self.name) else Path(self.name).name
            file = replace(ModelFile.from_unet(pipeline.unet), training={"source": source})
            FrozenEncoders(settings, sources).write_folder(file, folder)

    def _load(self) -> Any:
        """Return the pipeline, from its plain weights or else from a 16-bit variant of them."""
        unused = {"safety_checker": None, "feature_extractor": None} if self.takes_text else {}
        load = partial(getattr(diffusers, self.kind).from_pretrained, low_cpu_mem_usage=False)
        # diffusers logs each failure, so a variant that a part has in place of plain weights leads.
        files = [file for end in ("safetensors", "bin") for file in self.folder.glob(f"*/*.{end}")]
        plain = {file.parent for file in files if len(file.suffixes) == 1}
        needed = " ".join(file.name for file in files if file.parent not in plain)
        errors = []
        for variant in sorted(_VARIANTS, key=lambda name: f".{name}" not in needed):
            try:
                return load(self.name, variant=variant, **unused)
            except Exception as error:  # these libraries raise errors of many families
                errors.append(error)
        raise DiscretaError(f"cannot load {self.name}: {explanation(errors[0])}") from errors[0]


def _config(folder: Path, part: str, name: str) -> dict[str, Any]:
    """The earliest pipelines keep their parts' files at the top."""
    config = read_json(folder / part / name if (folder / part).is_dir() else folder / name)
    if not isinstance(config, dict):
        raise DiscretaError(f"the config of its {part} is no JSON object")
    return config


def _check_unet(unet: Mapping[str, Any], is_in_pixels: bool) -> None:
    for key, value in _UNET_NEEDS.items():
        if unet.get(key, value) != value:
            raise DiscretaError(f"its unet has {key} {str(unet[key])[:40]}")
    channels = [unet.get(f"{end}_channels", 3 if is_in_pixels else 4) for end in ("in", "out")]
    if channels[0] != channels[1] or (is_in_pixels and channels[0] not in (1, 3)):
        raise DiscretaError(f"its unet takes {channels[0]} channels and gives {channels[1]}")
    _side(unet)


def _side(unet: Mapping[str, Any]) -> int:
    size = unet.get("sample_size")
    sides = set(size) if isinstance(size, list | tuple) else {size}
    if len(sides) > 1 or not isinstance(side := sides.pop(), int):
        raise DiscretaError(f"its unet has sample_size {size}, which is no side of a square")
    return side


def _saved_encoders(pipeline: Any, folder: Path) -> dict[str, Source]:
    pipeline.text_encoder.save_pretrained(folder / "text")
    pipeline.tokenizer.save_pretrained(folder / "text")
    pipeline.vae.save_pretrained(folder / "vae")
    return {
        "text_encoder": Source.find("text encoder", str(folder / "text")),
        "vae": Source.find("VAE", str(folder / "vae")),
    }
