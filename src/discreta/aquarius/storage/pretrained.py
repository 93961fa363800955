"""A pretrained pipeline of diffusers, written as a full-precision model of ours."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import diffusers

from discreta.aquarius.config import Settings
from discreta.aquarius.diffusion.process import PREDICTIONS, SCHEDULES, TRAIN_STEPS, USUAL_BETAS
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.storage.components import Components
from discreta.aquarius.storage.model_file import ModelFile
from discreta.errors import DiscretaError, first_line
from discreta.files import read_json

INDEX = "model_index.json"
_UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")
_STABLE_DIFFUSION = ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline")
_SCHEDULER_NEEDS = {
    "num_train_timesteps": TRAIN_STEPS,
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
    "thresholding": False,
    "clip_sample_range": 1,
}
_UNET_NEEDS = {
    "num_class_embeds": None,
    "class_embed_type": None,
    "addition_embed_type": None,
    "time_cond_proj_dim": None,
    "time_embedding_type": "positional",
}
_SAMPLING_STEPS, _STABLE_DIFFUSION_GUIDANCE = 20, 7.5


@dataclass(frozen=True)
class Pretrained:
    """A pipeline that can be converted, as far as its configs tell. No weight has been read."""

    name: str
    kind: str
    diffusion: dict[str, Any]

    @classmethod
    def check(cls, name: str, folder: Path) -> Self:
        """`folder` holds the pipeline's JSON files, if nothing else."""
        index = read_json(folder / INDEX)
        kind = index.get("_class_name") if isinstance(index, dict) else None
        try:
            if kind not in _UNCONDITIONAL + _STABLE_DIFFUSION:
                raise DiscretaError("it takes DDPM pipelines, and Stable Diffusion 1.x and 2.x")
            unet = _config(folder, "unet", "config.json", _UNET_NEEDS)
            scheduler = _config(folder, "scheduler", "scheduler_config.json", _SCHEDULER_NEEDS)
            _check_unet(unet, kind in _UNCONDITIONAL)
            return cls(name, str(kind), _diffusion(scheduler, kind in _UNCONDITIONAL))
        except DiscretaError as error:
            raise DiscretaError(f"{name}: convert cannot take this {kind}: {error}") from None

    @property
    def takes_text(self) -> bool:
        return self.kind in _STABLE_DIFFUSION

    def write(self, folder: Path) -> None:
        """Write a model folder, with the UNet in 16 bits and copies of the encoders."""
        unused = {"safety_checker": None, "feature_extractor": None} if self.takes_text else {}
        try:
            pipeline = getattr(diffusers, self.kind).from_pretrained(
                self.name, low_cpu_mem_usage=False, **unused
            )
        except Exception as error:  # these libraries raise errors of many families
            raise DiscretaError(f"cannot load {self.name}: {first_line(error)}") from error
        side, sources = _side(pipeline.unet.config), {}
        text: dict[str, Any] = {"encoder": None, "max_tokens": 1}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if self.takes_text:
                side *= pipeline.vae_scale_factor
                sources = _saved_encoders(pipeline, Path(scratch))
                is_masked = getattr(pipeline.text_encoder.config, "use_attention_mask", False)
                tokens = pipeline.tokenizer.model_max_length
                text = {"max_tokens": tokens, "encoder_mask": is_masked}
            guidance = _STABLE_DIFFUSION_GUIDANCE if self.takes_text else 1
            sections = {
                "text": text | {"normalize": False, "mask": False},
                "latents": {"patch": 1, "grey": pipeline.unet.config.in_channels == 1},
                "diffusion": self.diffusion,
                "sampling": {"steps": _SAMPLING_STEPS, "guidance_scale": guidance},
            }
            settings = Settings.model_validate({**sections, "height": side, "width": side})
            file = replace(ModelFile.from_unet(pipeline.unet), training={"source": self.name})
            Components(settings, sources).write_folder(file, folder)


def _config(folder: Path, part: str, name: str, needs: Mapping[str, Any]) -> dict[str, Any]:
    """The earliest pipelines keep their parts' files at the top."""
    config = read_json(folder / part / name if (folder / part).is_dir() else folder / name)
    for key, value in needs.items():
        if config.get(key, value) != value:
            raise DiscretaError(f"its {part} has {key} {str(config[key])[:40]}")
    return config


def _check_unet(unet: Mapping[str, Any], is_in_pixels: bool) -> None:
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


def _diffusion(scheduler: Mapping[str, Any], is_in_pixels: bool) -> dict[str, Any]:
    found = {}
    for key, theirs, usual, names in (
        ("schedule", "beta_schedule", "linear", SCHEDULES),
        ("prediction", "prediction_type", "epsilon", PREDICTIONS),
    ):
        value, ours = scheduler.get(theirs, usual), {b: a for a, b in names.items()}
        if value not in ours:
            raise DiscretaError(f"its scheduler has {theirs} {value}")
        found[key] = ours[value]
    ends = scheduler.get("beta_start", USUAL_BETAS[0]), scheduler.get("beta_end", USUAL_BETAS[1])
    betas = USUAL_BETAS if found["schedule"] == "cosine" else ends
    return {**found, "betas": betas, "clip": is_in_pixels and scheduler.get("clip_sample", False)}


def _saved_encoders(pipeline: Any, folder: Path) -> dict[str, Source]:
    pipeline.text_encoder.save_pretrained(folder / "text")
    pipeline.tokenizer.save_pretrained(folder / "text")
    pipeline.vae.save_pretrained(folder / "vae")
    return {
        "text_encoder": Source.find("text encoder", str(folder / "text")),
        "vae": Source.find("VAE", str(folder / "vae")),
    }
