"""PNG files that record how to draw them again."""

import io
import json
import re
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from discreta.aquarius.serving.painters import Painter, Settings

KEYWORD = "discreta"
VERSION = 1


def recorded_png(
    image: Image.Image, painter: Painter, prompt: str, seed: int, settings: Settings
) -> bytes:
    record = {"version": VERSION, "prompt": prompt, "seed": seed}
    record |= drawing_record(painter, settings)
    text = PngInfo()
    text.add_itxt(KEYWORD, json.dumps(record, ensure_ascii=False))
    out = io.BytesIO()
    image.save(out, "png", pnginfo=text)
    return out.getvalue()


def drawing_record(painter: Painter, settings: Settings) -> dict[str, Any]:
    """Return what decides a picture, besides its prompt and seed."""
    denoiser = painter.denoiser
    vae: Any = getattr(painter.pipeline, "vae", None)
    is_tiled = getattr(vae, "use_tiling", False)
    return {
        "settings": painter.recorded(settings),
        "model": {"mode": denoiser.file.mode, "step": denoiser.file.training.get("step")},
        "backend": denoiser.backend,
        "dtype": str(denoiser.dtype).removeprefix("torch."),
        "device": denoiser.device.type,
        "vae_tile_size": getattr(vae, "tile_sample_min_size", None) if is_tiled else None,
        **({"loras": painter.loras} if painter.loras else {}),
    }


def file_name(number: int, prompt: str, digits: int = 3) -> str:
    words = re.sub(r"[\W_]+", "-", prompt.lower())[:50].strip("-") or "image"
    return f"{number:0{digits}d}-{words}.png"
