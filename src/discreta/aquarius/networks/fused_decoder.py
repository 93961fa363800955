"""The upsampler of a VAE's decoder, on Winograd's convolution. It keeps its float weights.

The decoder's residual blocks are those of `fused_unet.py`.
"""

from typing import Any

from diffusers.models.upsampling import Upsample2D
from torch import Tensor

from discreta.aquarius.lowbit.backends.native import floats
from discreta.aquarius.lowbit.backends.native.stand_ins import StandIn


class WinogradUpsample(StandIn, Upsample2D):
    """The enlarged image is never made: the convolution reads each pixel four times."""

    stock = Upsample2D

    @staticmethod
    def covers(block: Any) -> bool:
        return block.interpolate and block.norm is None and floats.fits_winograd(block.conv)

    def forward(
        self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        is_usual = output_size is None and not args and not kwargs and self.can_fuse()
        if is_usual and floats.suits_winograd(self.conv, hidden_states, upsample=True):
            return floats.winograd(self.conv, (hidden_states,), upsample=True)
        return super().forward(hidden_states, output_size, *args, **kwargs)
