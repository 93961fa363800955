"""PNG files that record how to draw them again."""

import io
import json
import re
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from discreta.aquarius.pipeline.text_to_image import AquariusPipeline

KEYWORD, VERSION = "discreta", 1


def recorded_png(
    image: Image.Image, pipeline: AquariusPipeline, prompt: str, seed: int, **options: Any
) -> bytes:
    """Return `image` as a PNG. `options` are the pipeline's keywords, with None for a default."""
    asked = {key: value for key, value in options.items() if value is not None}
    is_tiled = pipeline.vae is not None and pipeline.vae.use_tiling
    file = pipeline.unet.file
    record = {
        "version": VERSION,
        "prompt": prompt,
        "seed": seed,
        "settings": _defaults(pipeline) | asked,
        "model": {"mode": file.mode, "step": file.training.get("step")},
        "backend": pipeline.unet.backend,
        "dtype": str(pipeline.dtype).removeprefix("torch."),
        "device": pipeline.device.type,
        "vae_tile_size": pipeline.vae.tile_sample_min_size if is_tiled else None,
    }
    text, out = PngInfo(), io.BytesIO()
    text.add_itxt(KEYWORD, json.dumps(record, ensure_ascii=False))
    image.save(out, "png", pnginfo=text)
    return out.getvalue()


def _defaults(pipeline: AquariusPipeline) -> dict[str, Any]:
    settings, sampling = pipeline.settings, pipeline.settings.sampling
    return {
        "negative_prompt": "",
        "height": settings.height,
        "width": settings.width,
        "num_inference_steps": sampling.steps,
        "solver": sampling.solver,
        "guidance_scale": sampling.guidance_scale,
        "guidance_interval": sampling.guidance_interval,
    }


def file_name(number: int, prompt: str) -> str:
    words = re.sub(r"[\W_]+", "-", prompt.lower())[:50].strip("-") or "image"
    return f"{number:03d}-{words}.png"
