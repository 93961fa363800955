"""A whole 512 px picture from the 558M model, text and decoder included, against diffusers.

The VAE is the real one. The UNet and the text encoder have random weights.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from diffusers import AutoencoderKL, DDIMScheduler
from full_size import random_model_file, write_qwen
from harness import added_peak_mb, hardware, interleaved, print_table
from PIL import Image
from sklearn.datasets import load_sample_images

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.config import PipelineConfig
from discreta.aquarius.encoders.codec import to_images, to_tensor
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.original import SETTINGS
from discreta.devices import resolve_device

PROMPT, VAE = "a red bus on a bridge", "stabilityai/sd-vae-ft-mse"


def plain_picture(
    text_encoder: Any, unet: Any, vae: Any, steps: int, side: int = 512
) -> list[Image.Image]:
    """The loop of a diffusers pipeline, on its own UNet, scheduler and VAE."""
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type="sample", clip_sample=False
    )
    scheduler.set_timesteps(steps)
    context = text_encoder([PROMPT])[0].to(unet.dtype)
    noise = torch.randn(1, 4, side // 8, side // 8)
    x = noise.to(unet.device, unet.dtype, memory_format=torch.channels_last)
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x, t, context).sample, t, x).prev_sample
    return to_images(
        (vae.decode(x / vae.config.scaling_factor).sample.float() / 2 + 0.5).clamp(0, 1)
    )


def lowest_psnr(ours: Any, reference: Any) -> float:
    """Decode the latents of scikit-learn's two photos with both; compare with the fp32 one."""
    photos = to_tensor(
        [Image.fromarray(photo) for photo in load_sample_images().images], (256, 256)
    )
    latents = reference.encode(photos).latent_dist.mean
    found, expected = (
        vae.decode(latents.to(vae.device, vae.dtype)).sample.float().cpu()
        for vae in (ours, reference)
    )
    return float(10 * torch.log10(4 / (found - expected).square().mean((1, 2, 3)).max()))


def decoding(vae: Any) -> Callable[[], object]:
    latents = torch.randn(1, 4, 64, 64).to(vae.device, vae.dtype, memory_format=torch.channels_last)
    return partial(vae.decode, latents)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = resolve_device(options.device)
    print(hardware(device))
    dtype = peers.fastest_plain_type(device)
    with tempfile.TemporaryDirectory() as scratch:
        text = Source.find("text encoder", str(write_qwen(Path(scratch, "qwen"))))
        encoders = FrozenEncoders(
            PipelineConfig.model_validate(SETTINGS),
            {"text_encoder": text, "vae": Source.find("VAE", VAE)},
        )
        encoders.write_folder(ModelFile.read(random_model_file()), folder := Path(scratch, "model"))
        ours = AquariusPipeline.from_pretrained(folder, options.backend, device=device)
        vae = AutoencoderKL.from_pretrained(VAE, low_cpu_mem_usage=False)
        print(f"our decoder's lowest PSNR against fp32: {lowest_psnr(ours.vae, vae):.1f} dB")
        torch.nn.Module.to(vae, device, dtype, memory_format=torch.channels_last)
        unet = peers.plain_unet(random_model_file(), device, dtype)
        pictures = {
            "diffusers": partial(plain_picture, ours.text_encoder, unet, vae),
            ours.unet.backend: lambda steps: ours(PROMPT, num_inference_steps=steps),
        }
        peaks = [added_peak_mb(partial(draw, 1), device) for draw in pictures.values()]  # warms up
        timed = {name: partial(draw, options.steps) for name, draw in pictures.items()}
        whole = interleaved(timed, options.rounds, warm_up=0)
    decoders = interleaved(
        dict(zip(whole, map(decoding, (vae, ours.vae)), strict=True)), options.rounds, warm_up=0
    )
    rows = [
        [
            name,
            *(f"{t[name]:.3g} ({t['diffusers'] / t[name]:.2f}x)" for t in (whole, decoders)),
            f"{peak:.0f}",
        ]
        for name, peak in zip(whole, peaks, strict=True)
    ]
    print_table(["", "the picture, s", "its decoder, s", "a picture adds, MB"], rows)


if __name__ == "__main__":
    main()
