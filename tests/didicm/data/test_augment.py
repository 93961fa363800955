import numpy as np
import pytest
import torch
from support import picture

from discreta import didicm
from discreta.didicm.config import AugmentSection
from discreta.didicm.data.augment import mix, shift_and_flip
from discreta.didicm.data.preprocessing import Preprocessing


@pytest.mark.parametrize("keys", [{"mixup": 0.8}, {"cutmix": 1.0}])
def test_a_mixed_image_holds_the_share_that_its_label_gets(keys):
    pixels = torch.zeros(2, 16, 16, 3, dtype=torch.uint8)
    pixels[0] = 255
    np.random.seed(0)
    for _ in range(10):
        mixed, share = mix(pixels, AugmentSection(**keys))
        assert (mixed.float().mean((1, 2, 3)) / 255).tolist() == pytest.approx(
            [share, 1 - share], abs=1e-5
        )


def test_shifts_and_flips_move_a_dot_to_every_place_in_reach():
    pixels = torch.zeros(300, 10, 10, 3, dtype=torch.uint8)
    pixels[:, 5, 2] = 1
    moved = shift_and_flip(pixels, AugmentSection(flip=True, shift=0.1))
    places = {tuple(place) for place in moved[..., 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (4, 5, 6) for column in (1, 2, 3, 6, 7, 8)}


@pytest.mark.parametrize("damage", [{"noise": 0.1}, {"blur": 1}, {"jpeg": 10}, {"resolution": 4}])
def test_damage_is_seeded_and_only_the_resolution_reaches_predictions(damage):
    prepare = Preprocessing.of(didicm.Config(data={"image_size": 12}, degrade=damage))
    image = picture(0)
    assert np.array_equal(prepare(image, 5), prepare(image, 5))
    assert not np.array_equal(prepare(image, 5), image)
    assert np.array_equal(prepare(image), image) != ("resolution" in damage)
