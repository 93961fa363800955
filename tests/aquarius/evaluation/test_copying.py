import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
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
    far, rows = NearestNeighbors(n_neighbors=1).fit(flat[20:]).kneighbors(flat)
    assert np.array_equal(found.images, pixels[20 + rows[[0, 1, 2499], 0]])
    assert found.distances == pytest.approx(far[[0, 1, 2499], 0] / 48**0.5, abs=1e-3)
    assert found.usual_distance == pytest.approx(np.median(far[:20]) / 48**0.5)


@pytest.mark.parametrize("side", [8, 256])
def test_the_report_shows_a_copy_beside_its_larger_original(tmp_path, side):
    pixels = np.stack([picture(i, channel=i).resize((400, 300)) for i in range(7)])
    copy = Image.fromarray(pixels[4]).resize((side, side), box=(50, 0, 350, 300))
    found = find_neighbours([copy], split(pixels, range(6)), split(pixels, [6]))
    assert found.distances[0] < found.usual_distance / 10
    write_results(tmp_path, [copy], ["<b>x"], [], {"count": 1}, found)
    (figure,) = re.findall("<figure>.*?</figure>", (tmp_path / "report.html").read_text(), re.S)
    assert "&lt;b&gt;x" in figure
    pair = np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', figure)[1]))))
    assert np.array_equal(pair[:, : len(pair)], pair[:, -len(pair) :])
