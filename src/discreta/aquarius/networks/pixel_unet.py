"""The UNet of a model in pixels, which has a head that works at full resolution."""

from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor, nn

from discreta.aquarius.networks.head import Head, clamped, guess_channels


class PixelUNet(UNet2DConditionModel):
    """It takes and gives patches, as the UNet without a head does.

    If it is `bounded`, its output is the clean image, and is held to the range of one.
    """

    def __init__(self, head_channels: int, bounded: bool, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.register_to_config(head_channels=head_channels, bounded=bounded)
        channels = self.config.in_channels
        guesses = guess_channels(channels)
        if self.config.out_channels != channels:
            raise ValueError("a head needs as many channels out as in")
        self.conv_out = nn.Conv2d(self.config.block_out_channels[0], guesses, 3, padding=1)
        self.head = Head(head_channels, self.time_embedding.linear_2.out_features, channels)
        for part in self.children():
            part.to(memory_format=torch.channels_last)  # it trains a tenth faster so

    def forward(
        self, sample: Tensor, timestep: Any, *args: Any, return_dict: bool = True, **kwargs: Any
    ) -> Any:
        guess = super().forward(sample, timestep, *args, return_dict=False, **kwargs)[0]
        output = self.head(
            guess, sample, self.time_embedding(self.get_time_embed(sample, timestep))
        )
        output = clamped(output) if self.config.bounded else output
        return UNet2DConditionOutput(sample=output) if return_dict else (output,)
