"""A model's card for the Hugging Face hub. Its facts are the saved file's, which has no path."""

from pathlib import Path

from discreta import __version__
from discreta.aquarius.config import PipelineConfig
from discreta.aquarius.storage.frozen_encoders import read_settings
from discreta.aquarius.storage.model_file import ModelFile

_WEIGHTS = {
    "ternary": "Ternary: −1, 0 or +1, times a scale for each {} weights, in the low-bit layers",
    "binary": "Binary: −1 or +1, times a scale for each {} weights, in the low-bit layers",
    "float": "16-bit floats",
}
_CARD = """---
{metadata}
---

# {title}

{summary} It was saved by the Python library Discreta {version}, which must be installed to run it.

```python
{usage}
```

| Property | Value |
|---|---|
{table}

This card was written from the model's file. The file records no licence, no description of the
training data and no evaluation. Encoders, and any model that this one was made from, keep their own
licences.
"""
_PIPELINE = """from discreta.aquarius import AquariusPipeline

pipe = AquariusPipeline.from_pretrained({name}{network})  # or a folder
pipe({prompt}).images[0].save("picture.png")"""
_THROUGH_DIFFUSERS = """

from diffusers import DiffusionPipeline  # this gives the same pipeline

pipe = DiffusionPipeline.from_pretrained({name}{network}, trust_remote_code=True)"""
_MODEL = """from discreta.aquarius import load_packed

model = load_packed({name}{into})  # or a folder"""


def model_card(path: Path, name: str, is_pipeline: bool) -> str:
    """Return the card of the packed file at `path`, whose id on the hub is `name`."""
    file = ModelFile.read(path)
    model_class = file.blueprint.family.model_class
    facts = {
        "Network": model_class.__name__ if model_class else "The author's `module`, not included",
        "Weights": _WEIGHTS[file.mode].format(file.blueprint.group_size),
        "File": f"`{path.name}`, {path.stat().st_size / 1e6:,.2f} MB",
    }
    if step := file.training.get("step"):
        facts["Training steps"] = f"{step:,}"
    metadata = ["tags:", "- discreta", f"- {file.mode}"]
    if is_pipeline:
        settings = read_settings(file.pipeline, path)
        takes_text = bool(settings.text.encoder)
        task = "text-to-image" if takes_text else "unconditional-image-generation"
        metadata = ["library_name: diffusers", f"pipeline_tag: {task}", *metadata]
        facts |= _pipeline_facts(settings)
        summary = f"A diffusion model that draws pictures{' from text' * takes_text}."
        is_whole_repository = name.count("/") == 1  # diffusers opens no pipeline in a subfolder
        usage = (_PIPELINE + _THROUGH_DIFFUSERS * is_whole_repository).format(
            name=f'"{name}"',
            network="" if model_class else ", network=module",
            prompt='"a prompt"' * takes_text,
        )
    else:
        summary = "A network with packed weights."
        usage = _MODEL.format(name=f'"{name}"', into="" if model_class else ", into=module")
    return _CARD.format(
        metadata="\n".join(metadata),
        title=f"A {file.mode} {'Aquarius model' if is_pipeline else 'network'}",
        summary=summary,
        version=__version__,
        usage=usage,
        table="\n".join(f"| {key} | {value} |" for key, value in facts.items()),
    )


def _pipeline_facts(settings: PipelineConfig) -> dict[str, str]:
    sampling = settings.sampling
    guidance = "no guidance"
    if sampling.guidance_scale > 1:
        guidance = f"a guidance scale of {sampling.guidance_scale:g}"
    return {
        "Pictures": f"{settings.width} × {settings.height} px",
        "Text encoder": _encoder(settings.text.encoder, "None"),
        "VAE": _encoder(settings.latents.vae, "None: it works on pixels"),
        "Noise schedule": f"`{settings.diffusion.schedule}`",
        "Default sampling": f"{sampling.steps} steps of `{sampling.solver}`, with {guidance}",
    }


def _encoder(name: str | None, absent: str) -> str:
    if not name:
        return absent
    if name.startswith("./"):
        return f"Included, in `{name.removeprefix('./')}/`"
    return f"`{name}`, from the hub"
