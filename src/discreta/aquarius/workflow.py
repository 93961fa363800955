"""A whole Aquarius run: from a config and data to a packed model and its report."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from discreta.aquarius.codec import Codec, load_codec
from discreta.aquarius.components import Components, naming
from discreta.aquarius.config import DEMO, SEEDED, Config, Settings
from discreta.aquarius.evaluation import generate, grid_prompts, prompt_agreement
from discreta.aquarius.judges import LabelJudge
from discreta.aquarius.model_file import FILE_NAME
from discreta.aquarius.pipeline import AquariusPipeline
from discreta.aquarius.report import write_grid, write_run_report
from discreta.aquarius.sources import Source
from discreta.aquarius.splits import Splits, make_splits
from discreta.aquarius.stored import StoredModel
from discreta.aquarius.task import DiffusionTask
from discreta.aquarius.text_encoder import TextEncoder, write_seeded_encoder
from discreta.aquarius.unet import architecture, build_unet
from discreta.console import is_main_process, note
from discreta.data.captioned import Captioned, caption_for
from discreta.data.images import typical_side
from discreta.errors import DiscretaError
from discreta.files import write_json
from discreta.training.loading import seed_globals
from discreta.training.logs import read_rows
from discreta.training.loop import Trainer
from discreta.training.run_folder import open_run, with_paths
from discreta.training.world import join_world


def train(
    config: Config | None = None, *, train_data: Any = None, validation_data: Any = None
) -> Path:
    """Train or resume, pack, sample, write the report, and return the run's folder.

    The data sets, if given, take the place of `data.path`; their items are (image, caption)
    or (image, list of captions).
    """
    datasets = {"train": train_data, "validation": validation_data}
    given = {k: Captioned.from_dataset(data) for k, data in datasets.items() if data is not None}
    run, config, splits = fit(config or Config(), given)
    if is_main_process():
        _sample_and_report(run, config, splits)
    return run


def fit(
    config: Config, given: Mapping[str, Captioned] | None = None
) -> tuple[Path, Config, Splits]:
    """Train or resume, and pack. Return the run's folder, its whole config and its splits."""
    with join_world(config.device) as world, tempfile.TemporaryDirectory() as scratch:
        config = with_paths(config, "aquarius", config.data.path, bool(given))
        earlier = StoredModel.open(config.model.init_from) if config.model.init_from else None
        if earlier:
            config = config.with_defaults(_inherited(earlier))
        if not (given or config.data.path):
            config = config.with_defaults(DEMO)
        config, sources = _find_sources(config, earlier)
        splits = make_splits(config, given)
        if "text_encoder" not in sources:
            write_seeded_encoder(Path(scratch), _vocabulary(config, splits), config.seed)
            sources["text_encoder"] = Source.find("text encoder", scratch)
        text = TextEncoder(sources["text_encoder"], config.text, world.device)
        codec = load_codec(sources.get("vae"), config.latents.patch)
        config = _with_defaults(config, splits, codec)
        note(f"{splits}; {config.data.image_size} px; text encoder {config.text.encoder}")

        side = _sample_side(config)
        sections = {
            name: getattr(config, name) for name in ("text", "latents", "diffusion", "sampling")
        }
        parts = Components(Settings(**sections, height=side, width=side), sources)
        keywords = _unet_keywords(config, text.width, codec.channels, earlier)
        training = {
            "config": config.model_dump(mode="json"),
            "data_fingerprint": None if given else splits.fingerprint(),
        }
        in_run = ("text_encoder",) if config.text.encoder == SEEDED else ()
        described = {
            "unet": keywords,
            "mode": config.model.mode,
            "group_size": config.model.group_size,
        }
        identity = {
            "model": described,
            "data": {"fingerprint": splits.fingerprint(), "image_size": config.data.image_size},
            "text": {
                **config.text.model_dump(exclude={"encoder"}),
                "revision": text.source.revision,
            },
            "latents": config.latents.model_dump(exclude={"vae"}),
            "diffusion": config.diffusion.model_dump(include={"schedule", "prediction"}),
        }
        record = {**described, "pipeline": parts.described(in_run), "training": training}
        with open_run(config, world, identity, aquarius=record) as run:
            if in_run:
                world.on_first(lambda: text.source.copy_to(run / "text_encoder"))
            unet = _initial_unet(config, keywords, earlier).to(world.device)
            pipeline = AquariusPipeline(unet, text, codec, parts)
            task = DiffusionTask(pipeline, splits, config, world, run, training)
            Trainer(task, config, world, run).fit()
    return run, config, splits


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
    return unseen | {text for captions in splits.train.captions for text in captions}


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


def _initial_unet(config: Config, keywords: dict[str, Any], earlier: StoredModel | None) -> Any:
    seed_globals(config.seed, 0)
    unet = build_unet(config.model.mode, group_size=config.model.group_size, **keywords)
    if earlier:
        unet.load_state_dict(earlier.latent_weights())
    if config.model.gradient_checkpointing:
        unet.enable_gradient_checkpointing()
    return unet


def _sample_and_report(run: Path, config: Config, splits: Splits) -> None:
    backend = "dense" if config.model.mode == "float" else config.evaluation.backend
    pipeline = AquariusPipeline.from_pretrained(run, backend, device=config.device)
    metrics: dict[str, Any] = {
        "backend": pipeline.unet.backend,
        "file_bytes": (run / "model" / FILE_NAME).stat().st_size,
    }
    prompts = grid_prompts(config, splits)
    images = generate(pipeline, pipeline.encode_prompt(prompts, warn_of_cuts=False))
    write_grid(run / "report" / "samples.png", images, prompts)
    if splits.labelled and len(splits.labelled[0].classes) > 1:
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device)
        measured, _ = prompt_agreement(pipeline, judge, held_out, config, config.evaluation.count)
        metrics |= {"split": splits.final_name, **measured}
    write_json(run / "report" / "metrics.json", metrics)
    write_run_report(run / "report", read_rows(run), metrics)
