import random

import numpy as np
import pytest
from PIL import Image
from support import picture
from timm.data import create_transform

from discreta.didicm import Config
from discreta.didicm.config import AugmentSection
from discreta.didicm.data.augment import picture_transforms
from discreta.didicm.data.preprocessing import Preprocessing


@pytest.mark.parametrize(("side", "crop"), [(56, 0.875), (17, 0.9), (32, 1)])
def test_the_central_crop_is_timm_s_to_the_pixel(side, crop):
    ours = Preprocessing.of(Config(data={"image_size": side, "crop": crop, "crop_rule": "timm"}))
    timm_s = create_transform(side, crop_pct=crop, interpolation="bicubic", normalize=False)
    for seed, size in enumerate(np.random.default_rng(0).integers(9, 200, (40, 2))):
        image = picture(seed, size)
        assert np.array_equal(ours(image), timm_s(image).permute(1, 2, 0))


@pytest.mark.parametrize("keys", [{}, {"crop_rule": "pad"}, {"crop_rule": "native"}])
@pytest.mark.parametrize("shape", [(16, 160), (160, 16), (1, 900)])
def test_the_model_sees_both_ends_of_a_long_image(keys, shape):
    pixels = np.zeros((min(shape), max(shape), 3), np.uint8)
    end = max(shape) // 10
    pixels[:, :end, 0] = pixels[:, -end:, 2] = 255
    image = Image.fromarray(pixels if shape[0] < shape[1] else pixels.transpose(1, 0, 2))
    prepare = Preprocessing.of(Config(data={"image_size": 40, **keys}))

    def ends_in(picture):
        red, _, blue = np.asarray(picture, int).transpose(2, 0, 1)
        return np.array([(red - blue).max() > 100, (blue - red).max() > 100])

    assert ends_in(prepare(image)).all()
    random.seed(0)
    square, crop = picture_transforms(AugmentSection(min_area=0.7), prepare)
    assert (np.mean([ends_in(crop(square(image))) for _ in range(20)], 0) > 0.5).all()
