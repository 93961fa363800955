"""Images of more than 8 bits get one range, in training and in prediction."""

import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import aquarius_config, didicm_config

from discreta import DiscretaError, didicm
from discreta.aquarius.run.plan import make_plan
from discreta.data.config import DataSection
from discreta.data.dataset import read_labelled
from discreta.data.decoding import read_image, to_image, upright_size
from discreta.data.ranging import in_range
from discreta.didicm.run.workflow import fit

WITH_COPIES = {"data.find_copies": False}  # the scans of a class are all alike
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def write_scans(black, white, dtype, channels=(), each=1):
    """Write a class that spans the range, and one that reaches half way."""
    for name, share in (("bright", 1), ("dim", 0.5)):
        Path("scans", name).mkdir(parents=True, exist_ok=True)
        values = (black + (white - black) * share * RAMP).astype(dtype)
        values = np.dstack([values] * channels[0]) if channels else values
        for i in range(each):
            tifffile.imwrite(
                f"scans/{name}/{i}.tif", values, photometric="rgb" if channels else None
            )
    return Path("scans")


def train_split(setting):
    return in_range(read_labelled("scans").splits, setting)["train"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("black", "white", "dtype", "channels", "found"),
    [
        (0, 4095, "u2", (), (0, 4095)),
        (0, 4095, ">u2", (), (0, 4095)),
        (0, 4095, "u2", (3,), (0, 4095)),
        (-1024, 3071, "i2", (), (-1024, 3071)),
        (29000, 31000, "u2", (), (29000, 31000)),
        (0, 2**20 - 1, "u4", (), (0, 2**20 - 1)),
        (-2, 6, "f4", (), (-2, 6)),
        (0, 2**-8, "f4", (), (0, 2**-8)),
        (0, 3000, "f8", (), (0, 3000)),
        (0, 3000, "f4", (3,), (0, 3000)),
        (0, 65535, "u2", (), None),
        (0, 65535, "u2", (3,), None),
        (0, 1, "f4", (), None),
    ],
)
def test_one_range_keeps_a_dim_class_dim(black, white, dtype, channels, found):
    write_scans(black, white, dtype, channels)
    data = train_split("auto")
    assert data.images.pixel_range == found
    for index, share in enumerate((1, 0.5)):
        assert np.abs(np.asarray(data.load(index))[..., 1] - 255 * share * RAMP).max() <= 1.01


def test_values_that_are_not_finite_do_not_set_the_range():
    write_scans(0, 500, "f4")
    tifffile.imwrite("scans/dim/0.tif", np.array([[np.nan, np.inf, 100]], "f4"))
    assert np.asarray(train_split("auto").load(1))[0, :, 0].tolist() == [0, 255, 51]


def test_a_tiff_that_pillow_cannot_open_is_upright_too():
    tifffile.imwrite("a.tif", RAMP[:2], extratags=[(0x0112, 3, 1, 6)])
    assert upright_size("a.tif") == (2, 8)
    assert np.array_equal(read_image("a.tif"), np.rot90(to_image(RAMP[:2]), -1))


@pytest.mark.parametrize(
    ("setting", "message"),
    [(None, "nearly black in the range 0 to 65535"), ((0, 1000), "clipped in the range 0 to 1000")],
)
def test_a_range_that_spoils_the_images_is_never_silent(setting, message):
    write_scans(0, 4095, "u2")
    with pytest.warns(UserWarning, match=message):
        train_split(setting)
    with pytest.warns(UserWarning, match=rf"0\.tif is {message}"):
        to_image("scans/bright/0.tif", setting)


@pytest.mark.filterwarnings("error")
def test_a_hot_pixel_does_not_darken_the_rest():
    write_scans(0, 4095, "u2", each=5)
    hot = np.zeros((16, 16), "u2")
    hot[0, 0] = 65535
    tifffile.imwrite("scans/dim/hot.tif", hot)
    assert train_split("auto").images.pixel_range == (0, 4095)


def test_the_range_is_printed_stored_and_used_in_prediction(capsys):
    run, _ = fit(didicm_config("run", write_scans(0, 4095, "u2", each=4), WITH_COPIES))
    assert "black to white is 0 to 4095" in capsys.readouterr().err
    values = tifffile.imread("scans/dim/0.tif")
    shown = np.rint(values * (255 / 4095)).astype(np.uint8)
    forms = [shown, "scans/dim/0.tif", values, Image.fromarray(values)]
    first, *others = didicm.Classifier.load(run).predict_proba(forms)
    assert np.allclose(others, first, atol=1e-6)
    with pytest.raises(DiscretaError, match=r"data\.pixel_range was"):
        fit(didicm_config("run", "scans", {"data.pixel_range": [0, 5000], **WITH_COPIES}))


@pytest.mark.filterwarnings("ignore:images are nearly black")
def test_a_run_whose_record_lacks_the_key_keeps_its_scaling():
    run, _ = fit(didicm_config("run", write_scans(0, 4095, "u2", each=4), WITH_COPIES))
    record = json.loads((run / "run.json").read_text())
    del record["config"]["data"]["pixel_range"], record["identity"]["data"]["pixel_range"]
    record["config"]["version"] = 1
    (run / "run.json").write_text(json.dumps(record))
    for _ in range(2):  # the first resume writes the record anew
        assert np.max(fit(didicm_config("run", "scans"))[1].train.load(0)) == 16


def test_aquarius_finds_the_range_and_its_cache_notices_another(tmp_path):
    config = aquarius_config("run", write_scans(0, 4095, "u2", each=2))
    found = make_plan(config, None, torch.device("cpu"), tmp_path / "encoder")
    assert found.config.data.pixel_range == (0, 4095)
    assert found.splits.train.images.stamp(0) != train_split((0, 5000)).images.stamp(0)


def test_a_range_must_rise():
    with pytest.raises(DiscretaError, match=r"data\.pixel_range.*below the second"):
        didicm_config("run", None, {"data.pixel_range": [5, 5]})


COLOUR = np.random.default_rng(0).integers(4096, size=(4, 6, 4), dtype=np.uint16)
COLOUR[..., 3] = 65535
LEGACY = DataSection(legacy_pixels=True).decoding


def write_colour(name, values):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".png"):
        Path(name).write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    else:
        tifffile.imwrite(name, values, photometric="rgb", compression="lzw")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("suffix", "channels"),
    [("png", [0, 1, 2]), ("png", [0, 1, 2, 3]), ("png", [0, 3]), ("tif", [0, 1, 2])],
)
def test_16_bit_colour_keeps_every_bit_in_the_data_s_range(suffix, channels):
    for name in "ab":
        write_colour(f"scans/{name}/0.{suffix}", COLOUR[..., channels])
    expected = np.rint(COLOUR[..., [0, 0, 0] if len(channels) == 2 else [0, 1, 2]] / 4095 * 255)
    data = train_split("auto")
    assert data.images.pixel_range == (0, 4095)
    assert np.array_equal(data.load(0), expected)
    assert np.array_equal(to_image(f"scans/a/0.{suffix}", (0, 4095)), expected)


def test_a_stored_model_still_sees_the_upper_8_bits():
    upper = COLOUR[..., :3] >> 8
    for name in ("a.png", "a.tif"):
        write_colour(name, COLOUR[..., :3])
        assert np.array_equal(read_image(name, None, LEGACY), upper)
    assert np.array_equal(read_image("a.png", (0, 4095), LEGACY), upper)
    assert np.array_equal(read_image("a.tif", (0, 4095), LEGACY), np.rint(upper * 257 / 4095 * 255))


def write_pages(name, pages, dtype="u1"):
    """Write pages of one value each, given as (value, side, whether flagged as a thumbnail)."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(name) as file:
        for value, side, flag in pages:
            file.write(np.full((side, side), value, dtype), subfiletype=flag, metadata=None)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f8"])
def test_a_stack_needs_a_page_and_gives_that_one(dtype):
    write_pages("a.tif", [(10, 8, 0), (99, 4, 1), (20, 8, 0), (30, 8, 0)], dtype)
    with pytest.raises(DiscretaError, match=r"a\.tif: .*several pages.*data\.page"):
        read_image("a.tif")
    for page, value in enumerate((10, 20, 30)):
        assert np.max(read_image("a.tif", (0, 255), DataSection(page=page).decoding)) == value
    with pytest.raises(DiscretaError, match="pages are 0 to 2"):
        read_image("a.tif", None, DataSection(page=3).decoding)
    assert np.max(read_image("a.tif", (0, 255), LEGACY)) == 10


@pytest.mark.parametrize(
    "pages", [[(10, 8, 0), (99, 6, 1)], [(99, 4, 1), (10, 8, 0)], [(10, 8, 0), (99, 4, 0)]]
)
def test_a_thumbnail_is_no_page(pages):
    write_pages("a.tif", pages)
    assert np.array_equal(read_image("a.tif"), np.full((8, 8, 3), 10))


def test_the_page_reaches_inspect_training_and_prediction(cli):
    for name, value in (("a", 40), ("b", 200)):
        for i in range(4):
            write_pages(f"scans/{name}/{i}.tif", [(0, 8, 0), (value + 10 * i, 8, 0)])
    assert "data.page" in cli("didicm", "inspect", "scans")[2]
    assert cli("didicm", "inspect", "scans", "data.page=1")[0] == 0
    run, splits = fit(didicm_config("run", "scans", {"data.page": 1, **WITH_COPIES}))
    assert np.min(splits.train.load(0)) >= 40
    shown = np.full((8, 8), 200, np.uint8)
    from_file, from_array = didicm.Classifier.load(run).predict_proba(["scans/b/0.tif", shown])
    assert np.allclose(from_file, from_array, atol=1e-6)
