import copy
import math
import random

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from support import relative_error
from torch import nn

from discreta.aquarius.lowbit.backends import native
from discreta.aquarius.networks import fused_decoder as decoder


def test_winograd_s_convolution_is_torch_s_at_any_size(kernel):
    for seed in range(16):
        chance = random.Random(seed)
        torch.set_num_threads(chance.randint(1, 3))
        conv = nn.Conv2d(chance.choice([64, 128]), chance.choice([64, 192]), 3, padding=1)
        norm, sides = (
            nn.GroupNorm(8, conv.in_channels),
            [chance.choice([1, 2, 5, 8, 37]) for _ in "hw"],
        )
        norm.weight.normal_(), norm.bias.normal_()
        x = 2 + torch.randn(chance.randint(1, 2), conv.in_channels, *sides)
        residual = torch.randn_like(conv(x))
        assert (
            relative_error(
                decoder.convolve(conv, x, norm, residual), conv(F.silu(norm(x))) + residual
            )
            < 1e-4
        )
        doubled = F.interpolate(x, scale_factor=2)
        assert relative_error(decoder.convolve(conv, x, upsample=True), conv(doubled)) < 1e-4
        x[0, 0, 0, 0] = math.nan
        assert decoder.convolve(conv, x)[0, :, 0, 0].isnan().all()


def test_a_decoder_keeps_its_weights_and_its_pictures_and_other_types_still_run(kernel):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    stock, latents = (
        AutoencoderKL(block_out_channels=(64, 64), **blocks).eval(),
        torch.randn(2, 4, 5, 6),
    )
    native.fuse((fast := copy.deepcopy(stock)).decoder)
    assert {decoder.WinogradResnet, decoder.WinogradUpsample} <= set(map(type, fast.modules()))
    assert fast.state_dict().keys() == stock.state_dict().keys()
    assert 0 < relative_error(fast.decode(latents).sample, stock.decode(latents).sample) < 1e-4
    assert torch.equal(*(vae.double().decode(latents.double()).sample for vae in (fast, stock)))
