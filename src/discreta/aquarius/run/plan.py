"""What a config comes to: its data, its encoders, and the network whose sizes follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from discreta.aquarius.config import (
    DEMO,
    DEMO_WITH_MUON,
    PROCESS_KEYS,
    Config,
    ModelSection,
    PipelineConfig,
)
from discreta.aquarius.data.buckets import Bucket, Size, assign_buckets
from discreta.aquarius.data.encoded import DECODING_KEYS
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.encoders.codec import Codec, load_codec
from discreta.aquarius.encoders.text import TextEncoder, load_text
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.networks.adapter import ConfiguredAdapter, Ends
from discreta.aquarius.networks.families import FAMILIES, adapter_of
from discreta.aquarius.run import user_code
from discreta.aquarius.run.encoders import find_encoders, recorded_revisions, with_words
from discreta.aquarius.run.user_code import NO_CODE, UserCode
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.stored import StoredModel
from discreta.data.captioned import Captioned
from discreta.data.images import typical_side
from discreta.devices import fastest_dtype
from discreta.errors import DiscretaError
from discreta.training.contents import identity_of
from discreta.training.resuming import range_to_train_in, resumed
from discreta.training.run_folder import differences, folder_of, with_paths
from discreta.training.supplied import Supplied

_HEAD_CHANNELS = 32
_LARGEST_WEIGHT = 4
_USER_S_STRIDE = 8  # so that a network can halve its input three times


@dataclass(frozen=True)
class Plan:
    config: Config
    """With every default filled in."""
    splits: Splits
    buckets: list[Bucket]
    """Of the training images."""
    text: TextEncoder
    codec: Codec
    encoders: FrozenEncoders
    blueprint: Blueprint
    earlier: StoredModel | None
    fingerprint: str
    is_given: bool
    """Whether the data came as Python objects, which the config alone cannot find again."""
    network: Supplied | None
    """The user's, with its low-bit layers."""
    code: dict[str, dict[str, str]]
    """The identities of the user's network and quantizer, where there are any."""

    @property
    def identity(self) -> dict[str, Any]:
        """What a resume may not change."""
        config = self.config
        return {
            "model": self.blueprint.header() | {"family": config.model.family},
            "data": {
                "fingerprint": self.fingerprint,
                **config.data.model_dump(include={"image_size", "crop", *DECODING_KEYS}),
            },
            "encoders": recorded_revisions(config, self.encoders.sources),
            "text": config.text.model_dump(exclude={"encoder", "revision", "tokens"}),
            "latents": {"factor": self.codec.factor},
            "diffusion": config.diffusion.model_dump(include={"schedule", "betas", "prediction"}),
            **({"source": self.earlier.digest()} if self.earlier else {}),
            **self.code,
        }

    def buckets_of(self, data: Captioned) -> list[Bucket]:
        return _buckets(data, self.config, self.codec, self.blueprint)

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
        config = self.config.model_dump(mode="json")
        return {"config": config, "data_fingerprint": fingerprint, **self.code}

    @property
    def header(self) -> dict[str, Any]:
        """A model file's header. With it and the encoders, any checkpoint can be packed."""
        pipeline = self.encoders.described(self.encoders.local)
        return self.blueprint.header() | {"pipeline": pipeline, "training": self.training}


def resumed_config(config: Config, has_datasets: bool = False) -> Config:
    """Return `config` with its paths, and with the values of the run that it resumes.

    Encoders that came with an earlier model are found through it, and a revision means nothing
    under another name, so those keys are found anew. The run's identity holds the encoders.
    """
    names = ["text.encoder", "latents.vae"] if config.model.init_from else []
    config = with_paths(config, "aquarius", config.data.path, has_datasets)
    return resumed(config, anew=["model.init_from", "text.revision", "latents.revision", *names])


def make_plan(
    config: Config,
    given: Mapping[str, Captioned] | None,
    device: torch.device,
    scratch: Path,
    keeps_inputs: bool = False,
    code: UserCode = NO_CODE,
) -> Plan:
    """Return the plan of a run. Nothing is written but a seeded encoder, to `scratch`."""
    user_code.check_resume(folder_of(config), "network", code.network is not None)
    network = None if code.network is None else Supplied.of("network", code.network, config.seed)
    if network:
        config = user_code.config_for(network.module, config)
    earlier = StoredModel.open(config.model.init_from) if config.model.init_from else None
    if earlier:
        user_code.check_network_of(
            earlier, config.model.init_from, network.module if network else None
        )
        config = config.with_defaults(_inherited(earlier, keeps_inputs))
    config = config.with_defaults(FAMILIES[config.model.family].defaults)
    if not (given or config.data.path):
        config = config.with_defaults(
            DEMO | DEMO_WITH_MUON if config.optimizer.name == "muon" else DEMO
        )
    config, sources = find_encoders(config, earlier)
    splits = make_splits(config, given, range_to_train_in(config, config.data.pixel_range))
    config = config.updated({"data.pixel_range": splits.train.images.pixel_range})
    sources = with_words(sources, config, splits, scratch, keeps_inputs)
    text = load_text(sources.get("text_encoder"), config.text, device)
    longest = text.check_captions(_captions(splits))
    if not config.text.max_tokens:
        config = config.updated({"text.tokens": max(longest, config.text.tokens or 0)})
        text.settings = config.text
    codec = load_codec(sources.get("vae"), config.latents, device)
    config = _with_defaults(config, splits, codec)
    if device.type == "cpu" and fastest_dtype(device) == torch.bfloat16:
        config = config.with_defaults({"train.precision": "bf16"})
    ends = Ends(codec.channels, text.width, config.diffusion.prediction == "x0")
    if network:
        user_code.apply_mode(network.module, config.model, code.quantizer)
        blueprint = Blueprint.of(network.module)
    else:
        blueprint = replace(_blueprint(config.model, ends, earlier), quantizer=code.quantizer)
    user_code.check_quantizer(config, code.quantizer or blueprint.quantizer, earlier)
    identities = {"network": network.identity} if network else {}
    if blueprint.quantizer is not None:
        identities["quantizer"] = identity_of(blueprint.quantizer)
    buckets = _buckets(splits.train, config, codec, blueprint)
    width, height = _sample_size(config, buckets, earlier if keeps_inputs else None)
    sections = config.model_dump(include={"text", "latents", "diffusion", "sampling"})
    sizes = [bucket.size for bucket in buckets]
    encoders = FrozenEncoders(
        PipelineConfig(**sections, height=height, width=width, sizes=sizes), sources
    )
    fingerprint = splits.fingerprint()
    return Plan(
        config,
        splits,
        buckets,
        text,
        codec,
        encoders,
        blueprint,
        earlier,
        fingerprint,
        bool(given),
        network,
        identities,
    )


def _inherited(earlier: StoredModel, keeps_inputs: bool) -> dict[str, Any]:
    """Return the defaults that fine-tuning takes from the earlier model."""
    blueprint, settings = earlier.file.blueprint, earlier.encoders.settings
    kind = {"mode": blueprint.mode, "group_size": blueprint.group_size}
    text = settings.text.model_dump(exclude={"encoder", "revision"})
    if not settings.text.encoder:
        text["encoder"] = None
    elif not keeps_inputs:  # new captions are read whole, even if the earlier ones were cut
        length = settings.text.max_tokens or settings.text.tokens
        text |= {"max_tokens": None, "tokens": length if settings.text.sees_padding else None}
    return {
        "model": kind if earlier.has_user_network else kind | _shape_keys(blueprint),
        "text": text,
        "latents": settings.latents.model_dump(include={"patch", "grey"}),
        "diffusion": settings.diffusion.model_dump(include=PROCESS_KEYS),
        "data": {"image_size": max(settings.height, settings.width)},
    }


def _adapter(blueprint: Blueprint) -> ConfiguredAdapter:
    adapter = adapter_of(blueprint.family.model_class)
    assert isinstance(adapter, ConfiguredAdapter), "a user's network has no config"
    return adapter


def _shape_keys(blueprint: Blueprint) -> dict[str, Any]:
    """Return the `model` keys that state a network's shape, or their defaults if none can."""
    keys = _adapter(blueprint).shape(blueprint.config)
    try:
        ModelSection.model_validate(keys)
    except ValidationError:
        return ModelSection(head_channels=keys["head_channels"]).model_dump(include=set(keys))
    return keys


def _captions(splits: Splits) -> list[str]:
    parts = splits.train, splits.validation, splits.final
    return sorted({caption for part in parts for own in part.captions for caption in own})


def _with_defaults(config: Config, splits: Splits, codec: Codec) -> Config:
    """Fill in the keys whose defaults depend on the data or the codec."""
    train, values = splits.train, {}
    if config.data.image_size is None:
        is_whole = not (config.data.crop or config.data.min_side)
        side = typical_side(train.images, train.rows, max if is_whole else min)
        side = min(256 if codec.source else 64, max(16, side))
        side = max(side, config.data.min_side or codec.factor)
        values["data.image_size"] = side // codec.factor * codec.factor
    if not config.train.lengths:
        values["train.steps"] = min(2000, max(500, 100 * len(train) // config.train.batch_size))
    is_colour = not (codec.source or config.latents.grey)
    if config.model.head_channels is None:
        values["model.head_channels"] = _HEAD_CHANNELS if is_colour else 0
    elif config.model.head_channels and not is_colour:
        raise DiscretaError("model.head_channels is for a model in colour pixels, without a VAE")
    if codec.source and (config.latents.grey or config.diffusion.clip):
        raise DiscretaError("latents.grey and diffusion.clip are for a model without a VAE")
    if config.diffusion.largest_weight is None:
        is_plain = config.diffusion.prediction == "x0" and not config.diffusion.min_snr
        values["diffusion.largest_weight"] = _LARGEST_WEIGHT if is_plain else 1
    if codec.source and config.model.family == "dit":
        config = config.with_defaults({"model.patch": 2})
    if not (config.diffusion.caption_dropout and config.text.encoder):
        config = config.with_defaults({"sampling.guidance_scale": 1})
    return config.with_defaults(config.diffusion.process.defaults).updated(values)


def _buckets(data: Captioned, config: Config, codec: Codec, blueprint: Blueprint) -> list[Bucket]:
    is_ours = blueprint.family.model_class is not None
    stride = _adapter(blueprint).stride(blueprint.config) if is_ours else _USER_S_STRIDE
    return assign_buckets(data, config.data, codec.factor, stride)


def _sample_size(config: Config, buckets: list[Bucket], earlier: StoredModel | None) -> Size:
    """Return the size of default samples: that of most images, or a square of typical area."""
    data = config.data
    assert data.image_size is not None
    if data.min_side:
        typical = data.bucket_step * round(0.8 * data.image_size / data.bucket_step)
        return max(data.min_side, typical), max(data.min_side, typical)
    if earlier:
        size = earlier.encoders.settings.width, earlier.encoders.settings.height
        if max(size) == data.image_size:
            return size
    return max(buckets, key=lambda bucket: len(bucket.members)).size


def _blueprint(model: ModelSection, ends: Ends, earlier: StoredModel | None) -> Blueprint:
    family = FAMILIES[model.family]
    new = family.blueprint(model.model_dump(), ends)
    if earlier is None:
        return new
    blueprint = earlier.file.blueprint
    for change in differences(_shape_keys(blueprint), family.shape(new.config)).values():
        raise DiscretaError(f"model.init_from: the network keeps its shape, but model.{change}")
    try:
        _adapter(blueprint).check_ends(blueprint.config, ends)
    except DiscretaError as error:
        raise DiscretaError(f"model.init_from: {error}") from None
    return replace(blueprint, mode=model.mode, group_size=model.group_size, quantizer=None)
