"""PNG files that record how to draw them again."""

import io
import json
import re
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from discreta.aquarius.pipeline.text_to_image import AquariusPipeline

KEYWORD = "discreta"
VERSION = 1


def recorded_png(
    image: Image.Image, pipeline: AquariusPipeline, prompt: str, seed: int, **options: Any
) -> bytes:
    """Return `image` as a PNG. `options` are the pipeline's keywords, with None for a default."""
    record = {"version": VERSION, "prompt": prompt, "seed": seed}
    record |= drawing_record(pipeline, **options)
    text = PngInfo()
    text.add_itxt(KEYWORD, json.dumps(record, ensure_ascii=False))
    out = io.BytesIO()
    image.save(out, "png", pnginfo=text)
    return out.getvalue()


def drawing_record(pipeline: AquariusPipeline, **options: Any) -> dict[str, Any]:
    """Return what decides a picture, besides its prompt and seed."""
    asked = {key: value for key, value in options.items() if value is not None}
    is_tiled = pipeline.vae is not None and pipeline.vae.use_tiling
    file = pipeline.unet.file
    return {
        "settings": _defaults(pipeline) | asked,
        "model": {"mode": file.mode, "step": file.training.get("step")},
        "backend": pipeline.unet.backend,
        "dtype": str(pipeline.dtype).removeprefix("torch."),
        "device": pipeline.device.type,
        "vae_tile_size": pipeline.vae.tile_sample_min_size if is_tiled else None,
    }


def _defaults(pipeline: AquariusPipeline) -> dict[str, Any]:
    settings = pipeline.settings
    sampling = settings.sampling
    return {
        "negative_prompt": "",
        "height": settings.height,
        "width": settings.width,
        "num_inference_steps": sampling.steps,
        "solver": sampling.solver,
        "guidance_scale": sampling.guidance_scale,
        "guidance_interval": sampling.guidance_interval,
    }


def file_name(number: int, prompt: str, digits: int = 3) -> str:
    words = re.sub(r"[\W_]+", "-", prompt.lower())[:50].strip("-") or "image"
    return f"{number:0{digits}d}-{words}.png"
