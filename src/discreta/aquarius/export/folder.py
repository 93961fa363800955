"""The folder that `export` writes. docs/onnx.md describes it."""

import json
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from discreta.aquarius.config import MAX_SIDE, PipelineConfig, SamplingSection
from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.diffusion.samplers import find_sampler
from discreta.aquarius.encoders.codec import Codec, load_codec
from discreta.aquarius.encoders.text import TextEncoder, load_text
from discreta.aquarius.export.graphs import write_graph
from discreta.aquarius.export.steps import step_table
from discreta.aquarius.export.web import Page, check_fits_a_browser, write_page, write_runtime
from discreta.aquarius.lowbit.packed_file import stored_tensors
from discreta.aquarius.networks.adapter import ConfiguredAdapter
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.pipeline.stepping import SolverSteps
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.model_file import ModelFile
from discreta.console import note, warn
from discreta.errors import DiscretaError
from discreta.files import filling

VERSION = 2
CPU = torch.device("cpu")
_USUAL_LATENT_SIDE = 64
_TRACED = ["a picture of a thing", "a"]
_TRIED = ["", "a photo of a small red bus in the rain", "two"]


def export(
    location: Path,
    out: Path,
    sides: list[int | None],
    sampling: Mapping[str, Any],
    page: Page | None = None,
) -> None:
    """Write a packed file's model to the empty folder `out`, all of it or nothing.

    `sides` are the height and the width, and `sampling` has keys of the model's `sampling`.
    """
    file = ModelFile.read(location)
    _adapter(file)  # or refuse
    if (file.pipeline or {}).get("safety", {}).get("checker"):
        warn("an export does not hold the model's safety checker, so its pictures are unfiltered")
    with filling(out) as scratch:
        if file.pipeline is not None:
            encoders = FrozenEncoders.find(file, location)
            _write_pipeline(file, encoders, scratch, sides, sampling, page)
        elif sampling or page:
            raise DiscretaError(
                f"{location} holds a denoiser alone, so it is exported with no sampler and no "
                "page; for those, export a run or a model folder"
            )
        else:
            own = file.blueprint.config.get("sample_size") or _USUAL_LATENT_SIDE
            usual = own if isinstance(own, list) else [own, own]
            _write_unet(file, scratch / "unet.onnx", _sides(sides, usual, 1), None, True)


def _adapter(file: ModelFile) -> ConfiguredAdapter:
    adapter = adapter_of(file.blueprint.family.model_class)
    if not isinstance(adapter, ConfiguredAdapter):
        raise DiscretaError(
            "export takes Aquarius's own networks, a UNet2DConditionModel or a UNet2DModel, "
            "and no other"
        )
    return adapter


def _write_unet(
    file: ModelFile, path: Path, sides: list[int], tokens: int | None, has_mask: bool
) -> None:
    """Write the denoiser for latents of these `sides`. With `tokens` None, it takes any number."""
    adapter = _adapter(file)
    unet = file.blueprint.shell()
    low_bit = {
        f"{name}.weight": partial(file.quantized, name, layer.weight.shape, CPU)
        for name, layer in file.blueprint.low_bit(unet).items()
    }
    # The low-bit weights are never written or read, so their pages take no memory.
    weights = {
        key: torch.empty(tensor.shape) if key in low_bit else file.unquantized(key).float()
        for key, tensor in stored_tensors(unet).items()
    }
    unet.load_state_dict(weights, strict=False, assign=True)
    ends = adapter.stated_ends(unet.config)
    inputs = {"latents": torch.zeros(2, ends.channels, *sides), "timestep": torch.ones(2)}
    if ends.text_width:
        inputs["context"] = torch.zeros(2, tokens or 7, ends.text_width)
        inputs["mask"] = torch.ones(2, tokens or 7, dtype=torch.int64)

    def denoise(model: nn.Module, latents: Tensor, timestep: Tensor, *text: Tensor) -> Tensor:
        return adapter.predict(model, latents, timestep, Conditioning(*text[: 1 + has_mask]))

    note("exporting the denoiser")
    free = () if tokens else ("context", "mask")
    write_graph(path, unet, denoise, inputs, ["output"], low_bit, free)


def _write_pipeline(
    file: ModelFile,
    encoders: FrozenEncoders,
    folder: Path,
    sides: list[int | None],
    sampling: Mapping[str, Any],
    page: Page | None,
) -> None:
    settings = encoders.settings
    encoder = load_text(encoders.sources.get("text_encoder"), settings.text, CPU)
    if not encoder.takes_text and sampling.get("guidance_scale", 1) != 1:
        raise DiscretaError("this model is unconditional, so it has no prompt to be guided by")
    scale = settings.sampling.guidance_scale if encoder.takes_text else 1
    own = {"guidance_scale": max(1, scale)}  # less acts as 1
    steps = _steps(settings, settings.sampling.model_copy(update={**own, **sampling}))
    codec = load_codec(encoders.sources.get("vae"), settings.latents, CPU)
    pixels = _sides(sides, [settings.height, settings.width], codec.factor)
    latents = [codec.channels, *(side // codec.factor for side in pixels)]
    if page:  # before the graphs, which may take minutes
        check_fits_a_browser(encoder)
        write_runtime(folder, encoder.takes_text)
    if encoder.takes_text:
        _write_text_encoder(encoder, folder)
    tokens = encoder.length if encoder.takes_text else None
    _write_unet(file, folder / "unet.onnx", latents[1:], tokens, settings.text.mask)
    _write_decoder(codec, latents, folder / "decoder.onnx")
    table = {
        "version": VERSION,
        "latents": latents,
        "clip": settings.diffusion.clip,
        "steps": steps,
    }
    (folder / "sampling.json").write_text(json.dumps(table, indent=2) + "\n")
    shutil.copyfile(Path(__file__).with_name("draw.py"), folder / "draw.py")
    if page:
        write_page(folder, page, file.mode, pixels, has_vae=codec.source is not None)


def _steps(settings: PipelineConfig, sampling: SamplingSection) -> list[dict[str, Any]]:
    if not 1 <= sampling.guidance_scale < np.inf:
        raise DiscretaError(f"the guidance scale must be 1 or more, not {sampling.guidance_scale}")
    steps = SolverSteps(settings.diffusion.process, find_sampler(sampling.solver), sampling.steps)
    return step_table(steps, Guidance(sampling.guidance_scale, sampling.guidance_interval))


def _sides(asked: list[int | None], usual: list[int], factor: int) -> list[int]:
    sides = [side or own for side, own in zip(asked, usual, strict=True)]
    if any(side % factor or side > MAX_SIDE for side in sides):
        raise DiscretaError(
            f"height and width must be multiples of {factor}, up to {MAX_SIDE}, and are {sides}"
        )
    return sides


def _write_text_encoder(encoder: TextEncoder, folder: Path) -> None:
    """Write it with its tokenizer, and try both: a trace can freeze what depends on the text."""
    theirs = encoder.tokenizer
    length = encoder.length
    if not hasattr(theirs, "backend_tokenizer"):
        raise DiscretaError(f"'{encoder.source.name}' has no tokenizer that runs without torch")
    tokenizer = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    tokenizer.no_truncation()  # a prompt that is too long then fits no graph, and is not cut
    tokenizer.enable_padding(pad_id=theirs.pad_token_id, pad_token=theirs.pad_token, length=length)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    tokenizer.enable_truncation(length)  # for the trial texts alone

    def tokenize(texts: list[str]) -> dict[str, Tensor]:
        rows = tokenizer.encode_batch(texts)
        ids = [row.ids for row in rows]
        mask = [row.attention_mask for row in rows]
        return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}

    note("exporting the text encoder")
    expected = encoder(_TRIED, length)[0]
    path = folder / "text_encoder.onnx"
    write_graph(path, encoder.model(), encoder.embed, tokenize(_TRACED), ["context", "mask"])
    encoder.release()
    inputs = {name: tensor.numpy() for name, tensor in tokenize(_TRIED).items()}
    found = torch.from_numpy(onnxruntime.InferenceSession(path).run(None, inputs)[0])
    if not (found - expected).norm() <= 1e-3 * expected.norm():
        raise DiscretaError(f"'{encoder.source.name}' gives other embeddings in ONNX than in torch")


def _write_decoder(codec: Codec, latents: list[int], path: Path) -> None:
    def decode(_: nn.Module, x: Tensor) -> Tensor:
        return (codec.decode(x) / 2 + 0.5).clamp(0, 1)

    note("exporting the decoder")
    model = getattr(codec, "vae", nn.Identity())
    write_graph(path, model, decode, {"latents": torch.zeros(2, *latents)}, ["images"])
