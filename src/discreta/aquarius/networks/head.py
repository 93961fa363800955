"""A small head that works at full resolution, for any network in pixels.

A network over patches writes each patch with one linear map, which leaves a grid on its pictures.
It also has to carry all of the noisy image through its few channels, which leaves speckle. The
head looks across the patches' borders, and sees the noisy image itself.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_COLOURS = 3
_FEATURES = 5
"""For each pixel, a network gives the head a first guess of the colour, and some more features."""


def guess_channels(channels: int) -> int:
    """Return the channels that a head takes from a network over patches of `channels`."""
    if channels != _COLOURS * math.isqrt(channels // _COLOURS) ** 2:
        raise ValueError("a head needs the channels of square patches of colour pixels")
    return channels // _COLOURS * (_COLOURS + _FEATURES)


def clamped(output: Tensor) -> Tensor:
    """Return a clean image held to its range, with the gradient passing through.

    So black and white cost nothing to overshoot, and come out flat, while a pixel that is wrongly
    beyond the range is still pulled back.
    """
    return output.detach().clamp(-1, 1) + (output - output.detach())


class Head(nn.Module):
    def __init__(self, width: int, time_width: int, channels: int) -> None:
        super().__init__()
        self.patch = math.isqrt(channels // _COLOURS)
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
