"""From images in [-1, 1] to what the denoiser denoises, and back: a frozen VAE, or plain pixels."""

from collections.abc import Sequence
from typing import Self

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from discreta.aquarius.config import LatentsSection
from discreta.aquarius.encoders.sources import Source
from discreta.devices import frozen_dtype
from discreta.errors import DiscretaError


class PixelCodec:
    """Each square of `patch` x `patch` pixels becomes one position."""

    source = None

    def __init__(self, patch: int, grey: bool = False) -> None:
        self.factor = patch
        self.channels = (1 if grey else 3) * patch**2
        self.grey = grey

    def encode(self, images: Tensor) -> Tensor:
        return F.pixel_unshuffle(images.mean(1, True) if self.grey else images, self.factor)

    def decode(self, latents: Tensor) -> Tensor:
        images = F.pixel_shuffle(latents, self.factor)
        return images.repeat(1, 3, 1, 1) if self.grey else images

    def to(self, device: torch.device) -> Self:
        return self


class VaeCodec:
    """An image's latent is the mean of its posterior, scaled as the VAE's config says."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.vae = source.load_weights(diffusers.AutoencoderKL, low_cpu_mem_usage=False)
        config = self.vae.config
        self.factor = 2 ** (len(config.block_out_channels) - 1)
        self.channels = config.latent_channels
        self._scale = config.scaling_factor
        self._shift = config.shift_factor or 0.0

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        mean = self.vae.encode(images.to(self.vae.dtype)).latent_dist.mean
        return (mean.float() - self._shift) * self._scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        latents = latents / self._scale + self._shift
        return self.vae.decode(latents.to(self.vae.dtype)).sample.float()

    def check_unchanged(self) -> None:
        """Raise if the weights are no longer the source's, which is all that a model stores."""
        stored = VaeCodec(self.source).vae.state_dict()
        now = self.vae.state_dict()
        if stored.keys() != now.keys() or not all(
            torch.equal(t, stored[k].to(t)) for k, t in now.items()
        ):
            raise DiscretaError(
                "the VAE has changed, and a model only names its VAE; save it with "
                "pipeline.vae.save_pretrained(folder), and load the model with vae=folder"
            )

    def use_tiles(self, side: int) -> None:
        """Decode one image at a time, in overlapping tiles of `side` pixels."""
        self.vae.enable_slicing()
        self.vae.enable_tiling()
        self.vae.tile_sample_min_size = side
        self.vae.tile_latent_min_size = side // self.factor

    def to(self, device: torch.device) -> Self:
        # diffusers' own `to` warns of any cast.
        torch.nn.Module.to(self.vae, device, frozen_dtype(device))
        return self


Codec = PixelCodec | VaeCodec


def load_codec(vae: Source | None, settings: LatentsSection, device: torch.device) -> Codec:
    return VaeCodec(vae).to(device) if vae else PixelCodec(settings.patch, settings.grey)


def to_tensor(images: Sequence[Image.Image], size: tuple[int, int]) -> Tensor:
    """Return [B, 3, H, W] in [-1, 1]: the whole of each image, scaled to (width, height)."""
    fitted = [np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images]
    return torch.from_numpy(np.stack(fitted)).permute(0, 3, 1, 2) / 127.5 - 1


def to_images(unit: Tensor) -> list[Image.Image]:
    """Return [B, 3, H, W] in [0, 1] as PIL images."""
    pixels = (unit * 255).round().to("cpu", torch.uint8).permute(0, 2, 3, 1).numpy()
    return [Image.fromarray(np.ascontiguousarray(image)) for image in pixels]
