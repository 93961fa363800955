"""Pipelines as their makers would publish them: low-bit values in dense tensors."""

import diffusers
import torch
from support import TINY_DDPM

from discreta.aquarius.pipeline.stock import denoiser_of


def made_low_bit(pipeline, codes=(-1, 0, 1), group=128):
    """The blocks' layers get random codes, with float32 scales and a first group of zeros."""
    for name, layer in denoiser_of(pipeline).named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and "block" in name:
            count = layer.weight.numel()
            scales = (0.5 + torch.rand(-(-count // group))) * layer.weight.detach().std()
            scales[0] = 0
            signs = torch.tensor(codes)[torch.randint(len(codes), (count,))]
            values = signs * scales.repeat_interleave(group)[:count]
            layer.weight.data = values.view_as(layer.weight)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def ddpm():
    return diffusers.DDPMPipeline(diffusers.UNet2DModel(**TINY_DDPM), diffusers.DDPMScheduler())
