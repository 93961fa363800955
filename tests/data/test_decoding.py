import os
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import picture

from discreta import DiscretaError
from discreta.data.decoding import read_image, to_image, upright_size

ORANGE = (250, 120, 10)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"é b{end}", "RGB") for end in (".JPG", ".png", ".webp", ".bmp", ".tiff")),
        ("cmyk.jpg", "CMYK"),
        ("palette.png", "P"),
    ],
)
def test_every_format_and_mode_shows_its_colour(name, mode):
    Image.new("RGB", (9, 7), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE).save(name)
    assert np.abs(np.asarray(read_image(name), int) - ORANGE).max() <= 3


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff"])
def test_16_bit_grey_is_scaled_to_its_range(name):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(name)
    assert np.asarray(read_image(name))[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


def test_transparency_shows_white():
    Image.new("RGBA", (2, 2), (0, 0, 0, 51)).save("a.png")
    Image.new("P", (2, 2)).save("p.png", transparency=0)
    assert read_image("a.png").getpixel((0, 0)) == (204, 204, 204)
    assert read_image("p.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_a_rotated_photo_is_upright_and_so_is_its_size(name):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # a quarter turn clockwise brings the left half to the top
    image.save(name, exif=exif)
    shown = read_image(name)
    assert shown.size == upright_size(name) == (16, 32)
    assert shown.getpixel((8, 4))[0] > 200 > 50 > shown.getpixel((8, 28))[0]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.bmp", "a.tiff"])
@pytest.mark.parametrize("share", [0, 0.8])
def test_an_empty_or_truncated_file_is_named(name, share):
    picture(0, (64, 64)).save(name)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(DiscretaError, match=name):
        read_image(name)


def test_arrays_and_tensors_of_one_picture_agree():
    pixels = np.asarray(picture(0))
    for form in (pixels / 255, pixels.astype(int), torch.tensor(pixels).permute(2, 0, 1) / 255):
        assert np.array_equal(to_image(form), pixels)
    with pytest.raises(DiscretaError, match="without normalisation"):
        to_image(pixels / 50 - 1)


def test_a_photo_of_108_megapixels_opens_without_a_warning_or_a_filter(recwarn):
    picture(0).save("a.jpg")
    content = Path("a.jpg").read_bytes()
    at = content.index(b"\xff\xc0") + 5
    Path("a.jpg").write_bytes(content[:at] + struct.pack(">HH", 9000, 12000) + content[at + 4 :])
    warnings.simplefilter("always")
    assert upright_size("a.jpg") == (12000, 9000)
    assert not recwarn


def test_a_phone_s_heic_is_upright_and_pillow_stays_as_it_was():
    path = Path(__file__).with_name("turned.heic")  # 128 x 64, orange on the left, orientation 6
    shown = read_image(path)
    assert shown.size == upright_size(path) == (64, 128)
    assert np.abs(np.array(shown.getpixel((32, 16))) - ORANGE).max() <= 6
    assert "HEIF" not in Image.OPEN
    Path("cut.heic").write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DiscretaError, match=r"cut\.heic"):
        read_image("cut.heic")


def exif_block(*entries):
    body = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + body + bytes(4)


TURNED = (0x0112, 3, 1, 6)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the block
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    ("block", "size"),
    [
        pytest.param(exif_block(TURNED, (0x011A, 2, 4, 0x616263)), (16, 32), id="wrong type"),
        pytest.param(exif_block((0x010F, 2, 99, 9999), TURNED), (16, 32), id="wild offset"),
        pytest.param(exif_block(TURNED, (0x8769, 4, 1, 9999)), (16, 32), id="wild pointer"),
        pytest.param(exif_block(TURNED)[:12], (32, 16), id="cut short"),
        pytest.param(b"Exif\0\0not a TIFF header", (32, 16), id="no header"),
    ],
)
def test_malformed_exif_is_read_and_upright_where_it_can_be(name, block, size):
    picture(0, (32, 16)).save(name, exif=block)
    assert read_image(name).size == upright_size(name) == to_image(read_image(name)).size == size


def test_bytes_an_open_file_and_a_pipe_read_as_the_path_does():
    picture(0).save("a.png")
    with Path("a.png").open("rb") as file:
        assert to_image(file) == to_image(Path("a.png").read_bytes()) == read_image("a.png")
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as pipe:
        pipe.write(Path("a.png").read_bytes())
    assert to_image(f"/dev/fd/{reader}") == read_image("a.png")
    os.close(reader)


def test_a_jpeg_is_decoded_smaller_on_request_but_not_below_the_side():
    picture(0, (256, 128)).save("a.jpg")
    assert read_image("a.jpg", at_least=30).size == (64, 32)


def test_the_image_that_memory_runs_out_on_is_named(monkeypatch):
    picture(0).save("large.png")
    monkeypatch.setattr(Image.Image, "convert", lambda *_: bytes(2**60))
    with pytest.raises(DiscretaError, match=r"large\.png: not enough memory"):
        read_image("large.png")
