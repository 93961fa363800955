import base64
import io
import re

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps
from sklearn.datasets import load_sample_images
from sklearn.neighbors import NearestNeighbors
from support import picture

from discreta.aquarius.evaluation.copying import find_neighbours
from discreta.aquarius.evaluation.report import write_results
from discreta.data.captioned import Captioned
from discreta.data.images import ArrayImages


def split(pixels, rows):
    return Captioned(ArrayImages(pixels), np.array(rows), [("a",)] * len(rows))


def test_neighbours_are_scikit_learn_s_and_never_held_out_images():
    pixels = np.random.default_rng(0).integers(256, size=(2500, 4, 4, 3), dtype=np.uint8)
    train, held_out = split(pixels, range(20, 2500)), split(pixels, range(20))
    found = find_neighbours([Image.fromarray(pixels[i]) for i in (0, 1, 2499)], train, held_out)
    flat = pixels.reshape(2500, -1).astype(float)
    both = np.concatenate([flat[20:], pixels[20:, :, ::-1].reshape(2480, -1)])
    rows = NearestNeighbors(n_neighbors=1).fit(both).kneighbors(flat[[0, 1, 2499]])[1]
    assert np.array_equal(found.images, pixels[20 + rows[:, 0] % 2480])


def test_copies_of_photos_are_found_and_flat_or_blurred_pictures_are_not():
    tiles = [
        np.asarray(Image.fromarray(photo[y : y + 96, x : x + 96]).resize((32, 32)))
        for photo in load_sample_images().images
        for y in range(0, 300, 96)
        for x in range(0, 500, 96)
    ]
    pixels = np.stack([*tiles, np.full_like(tiles[0], 128)])
    train, held_out = split(pixels, range(0, 49, 2)), split(pixels, range(1, 49, 2))
    detailed = [Image.fromarray(pixels[i]) for i in (6, 8, 14, 20, 32)]
    noise = np.random.default_rng(0).normal(0, 3, (32, 32, 3))
    copies = [
        *map(ImageOps.mirror, detailed),
        *(Image.fromarray((image + noise).clip(0, 255).astype(np.uint8)) for image in detailed),
    ]
    others = [
        *(Image.new("RGB", (32, 32), (grey,) * 3) for grey in (0, 128, 255)),
        *(image.filter(ImageFilter.GaussianBlur(2)) for image in detailed),
        *map(Image.fromarray, pixels[1::2]),
    ]
    assert find_neighbours(copies, train, held_out).metrics["copies"] == len(copies)
    assert find_neighbours(others, train, held_out).metrics["copies"] == 0


@pytest.mark.parametrize("side", [8, 256])
def test_the_report_shows_a_copy_beside_its_larger_original(tmp_path, side):
    pixels = np.stack([picture(i, channel=i).resize((400, 300)) for i in range(7)])
    copy = Image.fromarray(pixels[4]).resize((side, side), box=(50, 0, 350, 300))
    found = find_neighbours([copy], split(pixels, range(6)), split(pixels, [6]), crop=True)
    write_results(tmp_path, [copy], ["<b>x"], [], {"backend": "dense"}, found)
    page = (tmp_path / "report.html").read_text()
    assert "1 of the 1 samples shown looks like a copy" in page
    (figure,) = re.findall("<figure>.*?</figure>", page, re.S)
    assert "&lt;b&gt;x" in figure
    pair = np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', figure)[1]))))
    assert np.array_equal(pair[:, : len(pair)], pair[:, -len(pair) :])
