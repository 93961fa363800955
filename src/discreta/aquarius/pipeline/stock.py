"""Opening and calling any of diffusers' own pipelines, by what its signature says it takes."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from PIL import Image

from discreta.aquarius.config import MAX_SIDE
from discreta.aquarius.storage.any_model import load_packed
from discreta.aquarius.storage.hub import packed_pipeline
from discreta.aquarius.storage.stock import StockPipeline, takes
from discreta.console import warn
from discreta.devices import frozen_dtype, resolve_device
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike

_DISTILLED_STEPS = 4  # which FLUX.2 klein was distilled for, though its class says 50


def open_stock(path: PathLike, backend: str = "auto", device: str | torch.device = "cpu") -> Any:
    """Return the pipeline that `import` or `convert` wrote, or None for any other model."""
    if (folder := packed_pipeline(path)) is None:
        return None
    target = resolve_device(device)
    dtype = frozen_dtype(target)
    stock = StockPipeline.find(folder)
    denoiser = load_packed(folder, backend, target, None if dtype == torch.float32 else dtype)
    pipeline = stock.load(target, denoiser.dtype, **{stock.denoiser: denoiser})
    if decoder := getattr(getattr(pipeline, "vae", None), "decoder", None):
        denoiser.accelerate(decoder)
    return pipeline


def denoiser_of(pipeline: Any) -> Any:
    return pipeline.unet if getattr(pipeline, "unet", None) is not None else pipeline.transformer


def defaults(pipeline: Any) -> dict[str, Any]:
    """Return the settings with which a pipeline draws unless it is told otherwise."""
    own = _parameters(pipeline)
    denoiser = denoiser_of(pipeline)
    latent = getattr(pipeline, "default_sample_size", None) or denoiser.config.get("sample_size")
    height, width = latent if isinstance(latent, list | tuple) else (latent, latent)
    factor = vae_factor(pipeline)
    settings = {
        "negative_prompt": "",
        "height": own.get("height") or (height and height * factor),
        "width": own.get("width") or (width and width * factor),
        "num_inference_steps": own.get("num_inference_steps"),
        "guidance_scale": own["guidance_scale"] if "guidance_scale" in honoured(pipeline) else 1.0,
    }
    if pipeline.config.get("is_distilled"):
        settings["num_inference_steps"] = _DISTILLED_STEPS
    file = getattr(denoiser, "file", None)
    return settings | (file.training.get("sampling", {}) if file else {})


def honoured(pipeline: Any) -> set[str]:
    """Return the settings that have an effect. Some pipelines take others, and ignore them."""
    own = _parameters(pipeline)
    config = denoiser_of(pipeline).config
    names = own.keys() & {"height", "width", "num_inference_steps", "guidance_scale"}
    # Where there is a "true" guidance, `guidance_scale` is only an input of the denoiser.
    has_true = "true_cfg_scale" in own
    if pipeline.config.get("is_distilled") or (has_true and not config.get("guidance_embeds")):
        names.discard("guidance_scale")
    is_guided = own["true_cfg_scale"] > 1 if has_true else not config.get("time_cond_proj_dim")
    return names | ({"negative_prompt"} if is_guided and "negative_prompt" in own else set())


def size_factor(pipeline: Any) -> int:
    """Return the number that a picture's sides must be multiples of."""
    processor = getattr(getattr(pipeline, "image_processor", None), "config", {})
    patch = denoiser_of(pipeline).config.get("patch_size")
    patched = vae_factor(pipeline) * (patch if isinstance(patch, int) else 1)
    least = 8 if hasattr(pipeline, "unet") and "height" in _parameters(pipeline) else 1
    return max(processor.get("vae_scale_factor", 1), patched, least)


def keywords(pipeline: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's keywords for these settings, in which None is the default, or refuse one."""
    own, usual, names = _parameters(pipeline), defaults(pipeline), honoured(pipeline)
    kind = type(pipeline).__name__
    asked = {key: value for key, value in settings.items() if value not in (None, "")}
    for key, value in asked.items():
        if key not in names and value != usual.get(key):
            fixed = f", which is always {usual[key]:g}" if usual.get(key) else ""
            raise DiscretaError(
                f"this {kind} takes no {key.replace('_', ' ')}{fixed}; leave it out"
            )
    chosen = {key: value for key, value in (usual | asked).items() if key in names}
    chosen = {key: value for key, value in chosen.items() if value not in (None, "")}
    scale = chosen.get("guidance_scale", 1)
    if not 0 <= scale < math.inf:
        raise DiscretaError(f"the guidance scale must be 0 or more, and is {scale}")
    if "negative_prompt" in chosen and own.get("true_cfg_scale", scale) <= 1:
        raise DiscretaError("a negative prompt needs a guidance above 1; raise the guidance")
    sides, factor = (
        [asked[key] for key in ("height", "width") if key in asked],
        size_factor(pipeline),
    )
    if any(side % factor or side > MAX_SIDE for side in sides):
        raise DiscretaError(
            f"height and width must be multiples of {factor}, up to {MAX_SIDE}, and are {sides}"
        )
    if "use_resolution_binning" in own:  # which draws at another size, and then resizes
        chosen["use_resolution_binning"] = False
    if pipeline.config.get("is_distilled") and "guidance_scale" in own:  # it warns of its default
        chosen["guidance_scale"] = 1.0
    return chosen


def draw(
    pipeline: Any,
    prompts: Sequence[str],
    seeds: Iterable[int],
    after_step: Callable[[], object] | None = None,
    **settings: Any,
) -> list[Image.Image]:
    """Return a picture for each prompt and its seed. `after_step` may raise, to end the work."""
    options = keywords(pipeline, settings) | subject(pipeline, prompts)
    if "negative_prompt" in options:
        options["negative_prompt"] = [options["negative_prompt"]] * len(prompts)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    vars(pipeline)["progress_bar"] = _Bar(after_step)
    try:
        output = pipeline(**options, generator=generators)
        images = output.images
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise DiscretaError(
            f"this {type(pipeline).__name__} cannot draw so ({first_line(error)}); if it needs "
            "other inputs, such as a picture, call it in Python"
        ) from error
    finally:
        del pipeline.progress_bar
    size = options.get("width", images[0].width), options.get("height", images[0].height)
    if images[0].size != size:
        raise DiscretaError(
            f"this pipeline drew {images[0].width} × {images[0].height} px in place of "
            f"{size[0]} × {size[1]}; ask for that size"
        )
    if any(getattr(output, "nsfw_content_detected", None) or ()):
        warn("the pipeline's safety checker has blacked out a picture")
    return images


def main_tokenizer(pipeline: Any) -> tuple[Any, int]:
    """Return the tokenizer that reads most of a prompt, which is the last, and its limit."""
    found = [x for name, x in sorted(pipeline.components.items()) if name.startswith("tokenizer")]
    tokenizer = next((x for x in reversed(found) if x is not None), None)
    limit = _parameters(pipeline).get("max_sequence_length")
    is_clip = type(tokenizer).__name__.startswith("CLIP")
    return tokenizer, limit if limit and not is_clip else getattr(tokenizer, "model_max_length", 0)


def token_count(tokenizer: Any, text: str) -> int:
    if tokenizer.chat_template:
        message = {"role": "user", "content": text}
        text = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
    return len(tokenizer(text, verbose=False).input_ids)


class _Bar:
    """Takes the place of `progress_bar`. Every pipeline has that, and only some a callback."""

    def __init__(self, after_step: Callable[[], object] | None) -> None:
        self.update = after_step or (lambda: None)

    def __call__(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> Any:
        return self if iterable is None else self._each(iterable)

    def _each(self, steps: Iterable[Any]) -> Iterator[Any]:
        for step in steps:
            yield step
            self.update()

    def __enter__(self) -> "_Bar":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def subject(pipeline: Any, prompts: Sequence[str]) -> dict[str, Any]:
    """Return the keywords that say what to draw."""
    kind = takes(type(pipeline))
    if kind == "text":
        return {"prompt": list(prompts)}
    if kind is None:
        if any(prompts):
            raise DiscretaError("this model is unconditional, and takes no prompt")
        return {"batch_size": len(prompts)}
    count = denoiser_of(pipeline).config.get("num_embeds_ada_norm") or 0
    numbers = {str(number): number for number in range(count)} | getattr(pipeline, "labels", {})
    if unknown := [prompt for prompt in prompts if prompt not in numbers]:
        raise DiscretaError(
            f"this model draws classes, and has none named {unknown[0][:60]!r}; give a class's "
            f"name, or its number from 0 to {count - 1}"
        )
    return {"class_labels": [numbers[prompt] for prompt in prompts]}


def _parameters(pipeline: Any) -> dict[str, Any]:
    """Return the keywords of a call, with their defaults."""
    parameters = inspect.signature(type(pipeline).__call__).parameters.values()
    return {p.name: None if p.default is p.empty else p.default for p in parameters}


def vae_factor(pipeline: Any) -> int:
    """Return the pixels for each position of the latents, along a side."""
    vae = getattr(getattr(pipeline, "vae", None), "config", {})
    levels = len(vae.get("block_out_channels", [None]))
    return getattr(pipeline, "vae_scale_factor", 2 ** (levels - 1))
