import io

import numpy as np
import torch
from PIL import Image, ImageEnhance
from sklearn.datasets import load_sample_image

from discreta.didicm.data.preprocessing import to_pixels
from discreta.didicm.evaluation.audit import Evidence, _twins
from discreta.didicm.prediction.features import sketch


def evidence(pictures):
    return Evidence(torch.empty(0), sketch(to_pixels([p.resize((64, 64)) for p in pictures])))


def test_altered_copies_of_a_photo_are_twins_and_other_parts_of_it_are_not():
    photo = load_sample_image("china.jpg")
    parts = [Image.fromarray(np.array(photo[150:350, x : x + 200])) for x in (0, 140, 280, 420)]
    parts[1].save(compressed := io.BytesIO(), "JPEG", quality=40)
    copies = [
        parts[1].resize((80, 80)),
        Image.open(compressed),
        ImageEnhance.Brightness(parts[1]).enhance(1.05),
    ]
    found = _twins(evidence([*copies, *parts[2:]]), evidence(parts[:2]))
    assert [(index, twin) for index, twin, _ in found] == [(0, 1), (1, 1), (2, 1)]
