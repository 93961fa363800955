"""What a config comes to: its data, its encoders, and the UNet whose sizes follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from discreta.aquarius.config import DEMO, SEEDED, Config, DataSection, Settings
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.diffusion.unet import architecture, family_of
from discreta.aquarius.encoders.codec import Codec, load_codec
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.encoders.text import TextEncoder, write_seeded_encoder
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.storage.components import Components, naming
from discreta.aquarius.storage.families import blueprint_header
from discreta.aquarius.storage.stored import StoredModel
from discreta.data.captioned import Captioned, caption_for
from discreta.data.images import typical_side
from discreta.errors import DiscretaError
from discreta.training.resuming import range_to_train_in, resumed
from discreta.training.run_folder import with_paths

_HEAD_CHANNELS, _LARGEST_WEIGHT, _MUON_RATE = 16, 4, 8e-3


@dataclass(frozen=True)
class Plan:
    config: Config
    """With every default filled in."""
    splits: Splits
    text: TextEncoder
    codec: Codec
    parts: Components
    blueprint: Blueprint
    earlier: StoredModel | None
    fingerprint: str
    is_given: bool
    """Whether the data came as Python objects, which the config alone cannot find again."""

    @property
    def identity(self) -> dict[str, Any]:
        """What a resume may not change."""
        config = self.config
        return {
            "model": blueprint_header(self.blueprint),
            "data": {
                "fingerprint": self.fingerprint,
                **config.data.model_dump(include={"image_size", "pixel_range"}),
            },
            "encoders": {part: source.revision for part, source in self.parts.sources.items()},
            "text": config.text.model_dump(exclude={"encoder", "revision"}),
            "latents": {"factor": self.codec.factor},
            "diffusion": config.diffusion.model_dump(include={"schedule", "prediction"}),
        }

    @property
    def counts(self) -> dict[str, int]:
        parts = {"training": self.splits.train, "validation": self.splits.validation}
        return {
            **{f"{name} images": len(part) for name, part in parts.items()},
            "captions": sum(len(own) for part in parts.values() for own in part.captions),
        }

    @property
    def training(self) -> dict[str, Any]:
        """What a model file records of its run."""
        fingerprint = None if self.is_given else self.fingerprint
        return {"config": self.config.model_dump(mode="json"), "data_fingerprint": fingerprint}

    @property
    def header(self) -> dict[str, Any]:
        """A model file's header. With it and the encoders, any checkpoint can be packed."""
        pipeline = self.parts.described(self.parts.local)
        return blueprint_header(self.blueprint) | {"pipeline": pipeline, "training": self.training}


def make_plan(
    config: Config, given: Mapping[str, Captioned] | None, device: torch.device, scratch: Path
) -> Plan:
    """Return the plan of a run. Nothing is written but a seeded encoder, to `scratch`."""
    config = with_paths(config, "aquarius", config.data.path, bool(given))
    config = resumed(config, anew=_found_anew(config))
    earlier = StoredModel.open(config.model.init_from) if config.model.init_from else None
    if earlier:
        config = config.with_defaults(_inherited(earlier))
    if not (given or config.data.path):
        config = config.with_defaults(DEMO)
    config, sources = _find_sources(config, earlier)
    splits = make_splits(config, given, range_to_train_in(config, config.data.pixel_range))
    config = config.updated({"data.pixel_range": splits.train.images.pixel_range})
    if "text_encoder" not in sources:
        write_seeded_encoder(scratch, _vocabulary(config.data, splits), config.seed)
        sources["text_encoder"] = Source.find("text encoder", str(scratch))
    text = TextEncoder(sources["text_encoder"], config.text, device)
    codec = load_codec(sources.get("vae"), config.latents.patch, device)
    config = _with_defaults(config, splits, codec)
    side = _sample_side(config.data)
    sections = config.model_dump(include={"text", "latents", "diffusion", "sampling"})
    parts = Components(Settings(**sections, height=side, width=side), sources)
    unet = _unet_keywords(config, text.width, codec.channels, earlier)
    blueprint = Blueprint(family_of(unet), unet, config.model.mode, config.model.group_size)
    return Plan(
        config, splits, text, codec, parts, blueprint, earlier, splits.fingerprint(), bool(given)
    )


def _found_anew(config: Config) -> list[str]:
    """Return the keys that a resume must not take from its record.

    Encoders that came with an earlier model may have lain in a temporary folder, and a revision
    means nothing under another name. The run's identity holds the encoders to what they were.
    """
    names = ["text.encoder", "latents.vae"] if config.model.init_from else []
    return ["model.init_from", "text.revision", "latents.revision", *names]


def _inherited(earlier: StoredModel) -> dict[str, Any]:
    """Return the defaults that fine-tuning takes from the earlier model."""
    blueprint, settings = earlier.file.blueprint, earlier.parts.settings
    return {
        "model": {
            "mode": blueprint.mode,
            "group_size": blueprint.group_size,
            "channels": blueprint.config["block_out_channels"],
            "layers_per_block": blueprint.config.get("layers_per_block", 2),
            "heads": blueprint.config["attention_head_dim"],
            "head_channels": blueprint.config.get("head_channels", 0),
        },
        "text": settings.text.model_dump(exclude={"encoder", "revision"}),
        "latents": {"patch": settings.latents.patch},
        "diffusion": {"prediction": settings.diffusion.prediction},
        "data": {"image_size": settings.height},
    }


def _find_sources(config: Config, earlier: StoredModel | None) -> tuple[Config, dict[str, Source]]:
    """Check, before any long work, that the encoders can be had; record their revisions."""
    sources = dict(earlier.parts.sources) if earlier else {}
    text, latents = config.text, config.latents
    if text.encoder != SEEDED and (not earlier or "encoder" in text.model_fields_set):
        sources["text_encoder"] = Source.find("text encoder", text.encoder, text.revision)
    if latents.vae:
        sources["vae"] = Source.find("VAE", latents.vae, latents.revision)
    return config.updated(naming(sources)), sources


def _vocabulary(data: DataSection, splits: Splits) -> set[str]:
    unseen = {caption_for(name, data.caption_template) for name in data.unseen_classes}
    return unseen.union(*splits.train.captions, *splits.validation.captions)


def _with_defaults(config: Config, splits: Splits, codec: Codec) -> Config:
    """Fill in the keys whose defaults depend on the data or the codec."""
    train, values = splits.train, {}
    if config.data.image_size is None:
        side = min(256 if codec.source else 64, max(16, typical_side(train.images, train.rows)))
        side = max(side, config.data.min_side or codec.factor)
        values["data.image_size"] = side // codec.factor * codec.factor
    if not config.train.lengths:
        values["train.steps"] = min(2000, max(500, 100 * len(train) // config.train.batch_size))
    if config.model.head_channels is None:
        values["model.head_channels"] = 0 if codec.source else _HEAD_CHANNELS
    elif config.model.head_channels and codec.source:
        raise DiscretaError("model.head_channels is for a model in pixels, and this one has a VAE")
    if config.diffusion.largest_weight is None:
        is_plain = config.diffusion.prediction == "x0" and not config.diffusion.min_snr
        values["diffusion.largest_weight"] = _LARGEST_WEIGHT if is_plain else 1
    if config.optimizer.name == "muon":
        config = config.with_defaults({"optimizer.lr": _MUON_RATE})
    if not config.diffusion.caption_dropout:
        config = config.with_defaults({"sampling.guidance_scale": 1})
    return config.updated(values)


def _sample_side(data: DataSection) -> int:
    """Return the side of default samples: with buckets, a square of typical area."""
    assert data.image_size is not None
    if data.min_side is None:
        return data.image_size
    return max(data.min_side, data.bucket_step * round(0.8 * data.image_size / data.bucket_step))


def _unet_keywords(
    config: Config, text_width: int, channels: int, earlier: StoredModel | None
) -> dict[str, Any]:
    model = config.model
    keywords: dict[str, Any] = {
        "block_out_channels": model.channels,
        "layers_per_block": model.layers_per_block,
        "attention_head_dim": model.heads,
        "cross_attention_dim": text_width,
        "in_channels": channels,
        "out_channels": channels,
    }
    head = {"head_channels": model.head_channels, "bounded": config.diffusion.prediction == "x0"}
    if earlier is None:
        return architecture(keywords | head if model.head_channels else keywords)
    unet = earlier.file.blueprint.config
    before, keywords = {"head_channels": 0, **unet}, keywords | head
    if changed := [key for key, value in keywords.items() if before.get(key, value) != value]:
        raise DiscretaError(
            f"model.init_from: the earlier UNet has {changed[0]} {before[changed[0]]}, "
            f"and this config needs {keywords[changed[0]]}"
        )
    return unet
