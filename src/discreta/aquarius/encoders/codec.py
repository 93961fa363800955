"""From images in [-1, 1] to what the UNet denoises, and back: a frozen VAE, or plain pixels."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from torch import Tensor

from discreta.aquarius.encoders.sources import Source
from discreta.devices import frozen_dtype


class PixelCodec:
    """Each square of `patch` x `patch` pixels becomes one position."""

    source = None

    def __init__(self, patch: int) -> None:
        self.factor, self.channels = patch, 3 * patch**2

    def encode(self, images: Tensor) -> Tensor:
        return F.pixel_unshuffle(images, self.factor)

    def decode(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(latents, self.factor)


class VaeCodec:
    """An image's latent is the mean of its posterior, scaled as the VAE's config says."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.vae = source.load_weights(AutoencoderKL, low_cpu_mem_usage=False)
        config = self.vae.config
        self.factor, self.channels = (
            2 ** (len(config.block_out_channels) - 1),
            config.latent_channels,
        )
        self._scale, self._shift = config.scaling_factor, config.shift_factor or 0.0

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        mean = self.vae.encode(self._meet(images)).latent_dist.mean
        return (mean.float() - self._shift) * self._scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(self._meet(latents / self._scale + self._shift)).sample.float()

    def use_tiles(self, side: int) -> None:
        """Decode one image at a time, in overlapping tiles of `side` pixels."""
        self.vae.enable_slicing()
        self.vae.enable_tiling()
        self.vae.tile_sample_min_size, self.vae.tile_latent_min_size = side, side // self.factor

    def _meet(self, x: Tensor) -> Tensor:
        """Bring the VAE to the device of `x`, and return `x` in the VAE's type."""
        dtype = frozen_dtype(x.device)
        if (self.vae.device, self.vae.dtype) != (x.device, dtype):
            torch.nn.Module.to(self.vae, x.device, dtype)  # diffusers' own `to` warns of any cast
        return x.to(dtype)


Codec = PixelCodec | VaeCodec


def load_codec(vae: Source | None, patch: int) -> Codec:
    return VaeCodec(vae) if vae else PixelCodec(patch)


def to_tensor(images: Sequence[Image.Image], size: tuple[int, int]) -> Tensor:
    """Return [B, 3, H, W] in [-1, 1]: each image scaled to cover (width, height), and cropped."""
    fitted = [np.asarray(ImageOps.fit(image, size, Image.Resampling.BICUBIC)) for image in images]
    return torch.from_numpy(np.stack(fitted)).permute(0, 3, 1, 2) / 127.5 - 1


def to_images(unit: Tensor) -> list[Image.Image]:
    """Return [B, 3, H, W] in [0, 1] as PIL images."""
    pixels = (unit * 255).round().to("cpu", torch.uint8).permute(0, 2, 3, 1).numpy()
    return [Image.fromarray(np.ascontiguousarray(image)) for image in pixels]
