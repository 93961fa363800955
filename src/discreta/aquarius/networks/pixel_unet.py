"""The UNet of a model in pixels, with a small head that works at full resolution.

A UNet over patches writes each patch with one linear map, which leaves a grid on its pictures.
It also has to carry all of the noisy image through its few channels, which leaves speckle. The
head looks across the patches' borders, and sees the noisy image itself.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor, nn

_COLOURS = 3
_FEATURES = 5
"""For each pixel, the UNet gives the head a first guess of the colour, and some more features."""


class PixelUNet(UNet2DConditionModel):
    """It takes and gives patches, as the UNet without a head does.

    If it is `bounded`, its output is the clean image, and is held to the range of one.
    """

    def __init__(self, head_channels: int, bounded: bool, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.register_to_config(head_channels=head_channels, bounded=bounded)
        patch = math.isqrt(self.config.in_channels // _COLOURS)
        if {self.config.in_channels, self.config.out_channels} != {_COLOURS * patch**2}:
            raise ValueError("a head needs the channels of square patches of colour pixels")
        guesses = (_COLOURS + _FEATURES) * patch**2
        self.conv_out = nn.Conv2d(self.config.block_out_channels[0], guesses, 3, padding=1)
        self.head = _Head(head_channels, self.time_embedding.linear_2.out_features, patch)
        for part in self.children():
            part.to(memory_format=torch.channels_last)  # it trains a tenth faster so

    def forward(
        self, sample: Tensor, timestep: Any, *args: Any, return_dict: bool = True, **kwargs: Any
    ) -> Any:
        guess = super().forward(sample, timestep, *args, return_dict=False, **kwargs)[0]
        output = self.head(
            guess, sample, self.time_embedding(self.get_time_embed(sample, timestep))
        )
        if self.config.bounded:
            # The gradient passes through, so black and white cost nothing to overshoot, and come
            # out flat, while a pixel that is wrongly beyond the range is still pulled back.
            output = output.detach().clamp(-1, 1) + (output - output.detach())
        return UNet2DConditionOutput(sample=output) if return_dict else (output,)


class _Head(nn.Module):
    def __init__(self, width: int, time_width: int, patch: int) -> None:
        super().__init__()
        self.patch = patch
        self.time_parts = [width, width, _COLOURS]
        self.time_emb_proj = nn.Linear(time_width, sum(self.time_parts))
        self.first = nn.Conv2d(2 * _COLOURS + _FEATURES, width, 3, padding=1)
        self.middle = nn.Conv2d(width, width, 3, padding=1)
        self.last = nn.Conv2d(width, _COLOURS, 3, padding=1)
        for parameter in (*self.time_emb_proj.parameters(), *self.last.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, guess: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        guess, noisy = (F.pixel_shuffle(x, self.patch) for x in (guess, noisy.to(guess.dtype)))
        timed = self.time_emb_proj(F.silu(time))[..., None, None]
        scale, shift, share = timed.split(self.time_parts, 1)
        both = torch.cat([guess, noisy], 1).contiguous(memory_format=torch.channels_last)
        hidden = F.silu(torch.addcmul(shift, self.first(both), 1 + scale))
        hidden = hidden + F.silu(self.middle(hidden))
        output = self.last(hidden) + guess[:, :_COLOURS] + share * noisy
        return F.pixel_unshuffle(output, self.patch)
