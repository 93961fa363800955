"""From a picture to the network's input: its shape, the degradations and the normalisation."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from discreta.data.decoding import BACKGROUND
from discreta.didicm.config import Config, DataSection, DegradeSection
from discreta.randomness import Stream

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
BICUBIC = Image.Resampling.BICUBIC
_MOST_ASPECT = 100  # resizing the whole of a thinner strip could take gigabytes
_NATIVE_STEP = 28  # one of DINOv2's patches at each end
_NATIVE_ASPECT = 2  # a longer strip is squashed to this, which bounds its cost


@dataclass(frozen=True)
class Preprocessing:
    data: DataSection
    damage: DegradeSection
    seed: int

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.data, config.degrade, config.seed)

    @property
    def size(self) -> int:
        return self.data.image_size or 224

    @property
    def keeps_whole(self) -> bool:
        return self.data.crop_rule in ("native", "squash", "pad")

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.data.interpolation.upper()]

    def resized(self, image: Image.Image) -> Image.Image:
        """Return the image in the shape of the network's input."""
        if self.data.crop_rule != "native":
            return self.square(image)
        excess = np.minimum(np.divide(image.size, min(image.size)), _NATIVE_ASPECT) - 1
        sides = self.size + _NATIVE_STEP * np.rint(excess * self.size / _NATIVE_STEP)
        return image.resize(sides.astype(int).tolist(), self.resampling)

    def square(self, image: Image.Image, size: int | None = None) -> Image.Image:
        """Return the image as a square, by default of the network's size."""
        size = size or self.size
        resampling = self.resampling
        if self.data.crop_rule in ("native", "squash"):
            return image.resize((size, size), resampling)
        if self.data.crop_rule == "pad":
            return padded(image, size, resampling)
        return self._centre(image, size, resampling)

    def _centre(self, image: Image.Image, size: int, resampling: Image.Resampling) -> Image.Image:
        data = self.data
        shorter = min(image.size)
        if data.crop_rule == "timm" and max(image.size) <= _MOST_ASPECT * shorter:
            scaled = math.floor(size / data.crop)
            width, height = (int(scaled * side / shorter) for side in image.size)
            x, y = round((width - size) / 2), round((height - size) / 2)
            return image.resize((width, height), resampling).crop((x, y, x + size, y + size))
        side = shorter * data.crop
        left, top = (image.width - side) / 2, (image.height - side) / 2
        return image.resize((size, size), resampling, (left, top, left + side, top + side))

    def degrade(self, image: Image.Image, key: int | None) -> Image.Image:
        """Lower the resolution, and add the damage that is seeded by `key`.

        Damage imitates what a user's pictures have already suffered, so they have no key.
        """
        degrade = self.damage
        if degrade.resolution and degrade.resolution < self.size:
            small = [side * degrade.resolution // min(image.size) for side in image.size]
            image = image.resize(small, BICUBIC).resize(image.size, BICUBIC)
        if key is None:
            return image
        if degrade.blur:
            image = image.filter(ImageFilter.GaussianBlur(degrade.blur))
        if degrade.noise:
            generator = np.random.default_rng([self.seed, Stream.DAMAGE, key])
            noisy = generator.normal(np.asarray(image), 255 * degrade.noise)
            image = Image.fromarray(np.rint(noisy).clip(0, 255).astype(np.uint8))
        if degrade.jpeg:
            image.save(encoded := io.BytesIO(), "JPEG", quality=degrade.jpeg)
            image = Image.open(encoded)
        return image

    def __call__(self, image: Image.Image, key: int | None = None) -> Image.Image:
        return self.degrade(self.resized(image), key)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Return the input [B, 3, H, W] for pixels [B, H, W, 3] from 0 to 255."""
        data = self.data
        mean, std = torch.tensor([data.mean or IMAGENET_MEAN, data.std or IMAGENET_STD])
        scale, offset = torch.stack([1 / (255 * std), -mean / std]).to(
            pixels.device, non_blocking=True
        )
        return torch.addcmul(offset, pixels, scale).permute(0, 3, 1, 2)


def padded(image: Image.Image, size: int, resampling: Image.Resampling) -> Image.Image:
    """As `ImageOps.pad`, which fails on a strip that would be under a pixel thick."""
    width, height = (max(1, round(side / max(image.size) * size)) for side in image.size)
    page = Image.new("RGB", (size, size), BACKGROUND)
    corner = round((size - width) / 2), round((size - height) / 2)
    page.paste(image.resize((width, height), resampling), corner)
    return page


def to_pixels(images: Sequence[Image.Image]) -> Tensor:
    """Return uint8 [B, H, W, 3], which is a quarter of the floats' size to send to a device."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images]))


def to_batches(images: Sequence[Image.Image]) -> list[Tensor]:
    """Return the pixels in order, with a new batch wherever the shape changes."""
    return [to_pixels(list(run)) for _, run in groupby(images, lambda image: image.size)]
