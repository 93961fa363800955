"""The pictures that an image-to-image call starts from."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.data.decoding import to_image
from discreta.data.tiff import PageError
from discreta.errors import DiscretaError

USUAL_STRENGTH = 0.8  # diffusers' default


def as_pictures(image: Any) -> list[Tensor]:
    """Return [3, H, W] in [0, 1] for each PIL image, file, array or tensor."""
    if isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4:
        if not len(image):
            raise DiscretaError("image is a picture, or a list of pictures that is not empty")
        return [picture for item in image for picture in as_pictures(item)]
    try:
        picture = to_image(image)
    except PageError as error:
        raise DiscretaError(
            f"{image}: this TIFF has several pages; pass one of them as a PIL image"
        ) from error
    return [torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255]


def resized(pictures: list[Tensor], sides: list[int]) -> Tensor:
    """Return [B, 3, H, W] in [-1, 1]. As in diffusers, a picture is stretched and not cropped."""
    scaled = [F.interpolate(p[None], sides, mode="bilinear", antialias=True) for p in pictures]
    return torch.cat(scaled) * 2 - 1


def steps_to_skip(steps: int, strength: float | None, has_image: bool) -> int:
    if not has_image:
        if strength is not None:
            raise DiscretaError("strength says how much of an image to redraw; give image too")
        return 0
    strength = USUAL_STRENGTH if strength is None else strength
    if not 0 < strength <= 1:
        raise DiscretaError(f"strength must be above 0 and at most 1, and is {strength}")
    return steps - max(1, int(steps * strength))
