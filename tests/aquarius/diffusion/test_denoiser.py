import pytest
import torch
from support import DEVICES, TINY_UNET, relative_error

from discreta import aquarius
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.diffusion.process import (
    ddim_timesteps,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["unpack", "int4", "dense"])
@torch.no_grad()
def test_the_denoiser_is_the_plain_call_across_prompts_sizes_and_batches(device, backend):
    aquarius.save_packed(aquarius.build_unet(**TINY_UNET), "unet")
    unet = aquarius.load_packed(
        "unet", backend, device, None if device == "cuda" else torch.float32
    )
    denoiser = Denoiser(unet, use_graph=device == "cuda")
    for batch, side, steps in [(2, 8, 3), (2, 8, 2), (1, 8, 2), (1, 5, 2), (2, 8, 2)]:
        x, context = torch.randn(batch, 4, side, 8).to(device), torch.randn(batch, 5, 32).to(device)
        mask, timesteps = (
            (torch.arange(5) < torch.randint(1, 6, (batch, 1))).to(device),
            ddim_timesteps(steps),
        )
        denoiser.prepare(x, timesteps, context, mask)
        for step, t in enumerate(timesteps):
            x = torch.randn_like(x)
            expected = unet(x, t, context, encoder_attention_mask=mask).sample
            assert relative_error(denoiser(x, step), expected) < (
                0.03 if device == "cuda" else 1e-4
            )
