"""Training augmentation. It draws from the global generators, which the trainer seeds."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from discreta.didicm.config import MAX_SIDE, AugmentSection
from discreta.didicm.data.preprocessing import IMAGENET_MEAN, Preprocessing

Transform = Callable[[Image.Image], Image.Image]


def picture_transforms(config: AugmentSection, preprocessing: Preprocessing) -> list[Transform]:
    """Return the steps that work on one picture at a time, beginning with its square."""
    steps: list[Transform] = [preprocessing.square]
    if not (config.min_area or config.rand_augment or config.color_jitter):
        return steps
    import timm.data  # these two take seconds
    import torchvision

    if config.min_area:
        crop = timm.data.RandomResizedCropAndInterpolation(
            preprocessing.size, scale=(config.min_area, 1.0), interpolation="random"
        )
        steps = [crop]
        if preprocessing.keeps_whole:
            # Of a long image, timm would crop the centre. The square is large enough for the
            # smallest crop to need no enlarging.
            side = min(MAX_SIDE, math.ceil(preprocessing.size / math.sqrt(config.min_area)))
            steps.insert(0, partial(preprocessing.square, size=side))
    if config.rand_augment:
        fill = tuple(round(255 * v) for v in preprocessing.data.mean or IMAGENET_MEAN)
        settings = {"translate_const": int(0.45 * preprocessing.size), "img_mean": fill}
        steps.append(timm.data.rand_augment_transform(config.rand_augment, settings))
    if config.color_jitter:
        steps.append(torchvision.transforms.ColorJitter(*[config.color_jitter] * 3))
    return steps


def shift_and_flip(pixels: Tensor, config: AugmentSection) -> Tensor:
    """Shift each image of [B, S, S, 3], repeating its edge, and mirror half of them."""
    count, side = pixels.shape[:2]
    reach = round(config.shift * side)
    if not reach and not config.flip:
        return pixels
    offsets = torch.randint(-reach, reach + 1, (2, count, 1))
    rows, columns = (torch.arange(side) + offsets).clamp(0, side - 1)
    if config.flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    starts = (torch.arange(count)[:, None] * side + rows) * side
    index = (starts[:, :, None] + columns[:, None]).flatten()
    return pixels.reshape(-1, 3).index_select(0, index).view(pixels.shape)


def mix(pixels: Tensor, config: AugmentSection) -> tuple[Tensor, float]:
    """Blend the batch with itself in reverse order; return it and each image's own share.

    The middle image of an odd batch is its own partner.
    """
    if config.cutmix and (not config.mixup or np.random.rand() < 0.5):
        side = pixels.shape[1]
        half = int(side * math.sqrt(1 - np.random.beta(config.cutmix, config.cutmix))) // 2
        rows, columns = (slice(max(0, c - half), c + half) for c in np.random.randint(side, size=2))
        patch, mixed = pixels[:, rows, columns].flip(0), pixels.clone()
        mixed[:, rows, columns] = patch
        return mixed, 1 - patch.shape[1] * patch.shape[2] / side**2
    if config.mixup:
        share = float(np.random.beta(config.mixup, config.mixup))
        return torch.lerp(pixels.flip(0).float(), pixels.float(), share), share
    return pixels, 1.0
