"""What a config comes to: its data, its encoders, and the UNet whose sizes follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from discreta.aquarius.config import DEMO, SEEDED, Config, Settings
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.diffusion.unet import architecture
from discreta.aquarius.encoders.codec import Codec, load_codec
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.encoders.text import TextEncoder, write_seeded_encoder
from discreta.aquarius.storage.components import Components, naming
from discreta.aquarius.storage.stored import StoredModel
from discreta.data.captioned import Captioned, caption_for
from discreta.data.images import typical_side
from discreta.errors import DiscretaError
from discreta.training.run_folder import with_paths


@dataclass(frozen=True)
class Plan:
    config: Config
    """With every default filled in."""
    splits: Splits
    text: TextEncoder
    codec: Codec
    parts: Components
    unet: dict[str, Any]
    """The keywords of `UNet2DConditionModel`."""
    earlier: StoredModel | None


def make_plan(
    config: Config, given: Mapping[str, Captioned] | None, device: torch.device, scratch: Path
) -> Plan:
    """Return the plan of a run. Nothing is written but a seeded encoder, to `scratch`."""
    config = with_paths(config, "aquarius", config.data.path, bool(given))
    earlier = StoredModel.open(config.model.init_from) if config.model.init_from else None
    if earlier:
        config = config.with_defaults(_inherited(earlier))
    if not (given or config.data.path):
        config = config.with_defaults(DEMO)
    config, sources = _find_sources(config, earlier)
    splits = make_splits(config, given)
    if "text_encoder" not in sources:
        write_seeded_encoder(scratch, _vocabulary(config, splits), config.seed)
        sources["text_encoder"] = Source.find("text encoder", str(scratch))
    text = TextEncoder(sources["text_encoder"], config.text, device)
    codec = load_codec(sources.get("vae"), config.latents.patch)
    config = _with_defaults(config, splits, codec)
    side = _sample_side(config)
    sections = config.model_dump(include={"text", "latents", "diffusion", "sampling"})
    parts = Components(Settings(**sections, height=side, width=side), sources)
    unet = _unet_keywords(config, text.width, codec.channels, earlier)
    return Plan(config, splits, text, codec, parts, unet, earlier)


def _inherited(earlier: StoredModel) -> dict[str, Any]:
    """Return the defaults that fine-tuning takes from the earlier model."""
    file, settings = earlier.file, earlier.parts.settings
    return {
        "model": {
            "mode": file.mode,
            "group_size": file.group_size,
            "channels": file.unet["block_out_channels"],
            "layers_per_block": file.unet.get("layers_per_block", 2),
            "heads": file.unet["attention_head_dim"],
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


def _vocabulary(config: Config, splits: Splits) -> set[str]:
    unseen = {
        caption_for(name, config.data.caption_template) for name in config.data.unseen_classes
    }
    return unseen.union(*splits.train.captions, *splits.validation.captions)


def _with_defaults(config: Config, splits: Splits, codec: Codec) -> Config:
    """Fill in the keys whose defaults depend on the data or the codec."""
    train, values = splits.train, {}
    if config.data.image_size is None:
        side = min(256 if codec.source else 64, max(16, typical_side(train.images, train.rows)))
        side = max(side, config.data.min_side or codec.factor)
        values["data.image_size"] = side // codec.factor * codec.factor
    if config.train.steps is None and config.train.epochs is None:
        values["train.steps"] = min(2000, max(500, 100 * len(train) // config.train.batch_size))
    if not config.diffusion.caption_dropout:
        config = config.with_defaults({"sampling.guidance_scale": 1})
    return config.updated(values)


def _sample_side(config: Config) -> int:
    """Return the side of default samples: with buckets, a square of typical area."""
    data = config.data
    assert data.image_size is not None
    if data.min_side is None:
        return data.image_size
    return max(data.min_side, data.bucket_step * round(0.8 * data.image_size / data.bucket_step))


def _unet_keywords(
    config: Config, text_width: int, channels: int, earlier: StoredModel | None
) -> dict[str, Any]:
    keywords = {
        "block_out_channels": config.model.channels,
        "layers_per_block": config.model.layers_per_block,
        "attention_head_dim": config.model.heads,
        "cross_attention_dim": text_width,
        "in_channels": channels,
        "out_channels": channels,
    }
    if earlier is None:
        return architecture(keywords)
    before = earlier.file.unet
    if changed := [key for key, value in keywords.items() if before.get(key, value) != value]:
        raise DiscretaError(
            f"model.init_from: the earlier UNet has {changed[0]} {before[changed[0]]}, "
            f"and this config needs {keywords[changed[0]]}"
        )
    return before
