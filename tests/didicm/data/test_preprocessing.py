import numpy as np
import pytest
from support import picture
from timm.data import create_transform

from discreta.didicm import Config
from discreta.didicm.data.preprocessing import Preprocessing


@pytest.mark.parametrize(("side", "crop"), [(56, 0.875), (17, 0.9), (32, 1)])
def test_the_central_crop_is_timm_s_to_the_pixel(side, crop):
    ours = Preprocessing.of(Config(data={"image_size": side, "crop": crop, "crop_rule": "timm"}))
    timm_s = create_transform(side, crop_pct=crop, interpolation="bicubic", normalize=False)
    for seed, size in enumerate(np.random.default_rng(0).integers(9, 200, (40, 2))):
        image = picture(seed, size)
        assert np.array_equal(ours(image), timm_s(image).permute(1, 2, 0))
