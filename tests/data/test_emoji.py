"""An emoji font, built here with fontTools."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from fontTools.feaLib.builder import addOpenTypeFeaturesFromString
from fontTools.fontBuilder import FontBuilder
from fontTools.ttLib.tables.DefaultTable import DefaultTable
from PIL import Image

from discreta import DiscretaError, aquarius
from discreta.data.dataset import read_captioned
from discreta.data.layouts import emoji

WAVE, HEART, TONES = 0x1F44B, 0x2764, range(0x1F3FB, 0x1F400)
NAMES = {
    "waving hand": [WAVE],
    **{f"waving hand: {n} skin tone": [WAVE, t] for n, t in zip(emoji.TONES, TONES, strict=True)},
    "red heart": [HEART, 0xFE0F],
}


def png(number):
    picture = Image.new("RGBA", (4, 4), (30 * number, 0, 0, 255))
    picture.putpixel((0, 0), (0, 0, 0, 0))
    picture.save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_font(path):
    """Its first glyphs are the pictures of NAMES. CBDT and CBLC are as OpenType lays them out."""
    drawn = [f"g{number}" for number in range(len(NAMES))]
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", *drawn, *(f"t{t}" for t in TONES)])
    builder.setupCharacterMap({WAVE: "g0", HEART: "g6", **{t: f"t{t}" for t in TONES}})
    builder.setupMaxp()
    rules = "".join(f"sub g0 t{tone} by g{i};" for i, tone in enumerate(TONES, 1))
    addOpenTypeFeaturesFromString(builder.font, f"feature ccmp {{{rules}}} ccmp;")
    bitmaps = [struct.pack(">5BI", 4, 4, 0, 4, 4, len(png(i))) + png(i) for i in range(len(drawn))]
    ends = np.cumsum([0, *map(len, bitmaps)])
    index = struct.pack(f">HHIHHI{len(ends)}I", 1, len(drawn), 8, 1, 17, 4, *ends)
    strike = struct.pack(">4I24xHH4B", 56, len(index), 1, 0, 1, len(drawn), 4, 4, 32, 1)
    tables = {"CBDT": b"\0\3\0\0" + b"".join(bitmaps), "CBLC": b"\0\3\0\0\0\0\0\1" + strike + index}
    for tag, data in tables.items():
        builder.font[tag] = DefaultTable(tag)
        builder.font[tag].data = data
    builder.font.recalcBBoxes = False
    builder.setupPost()
    builder.save(path)


def write_names(names):
    lines = ["# group: Smileys", "2764 ; unqualified # ❤ E0.6 red heart"]
    for name, points in names.items():
        codes, shown = " ".join(f"{p:04X}" for p in points), "".join(map(chr, points))
        lines.append(f"{codes:30}; fully-qualified     # {shown} E1.0 {name}")
    Path("emoji-test.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")


def test_each_name_gets_its_bitmap_on_white_and_one_skin_tone_is_held_out():
    write_font("font.ttf")
    write_names(NAMES | {"phoenix": [0x1F426, 0x200D, 0x1F525]})
    data = read_captioned("font.ttf")
    assert data.splits["test"].captions == [("waving hand: light skin tone",)]
    assert [(Path(u.path).name, u.reason) for u in data.unused] == [
        ("phoenix", "the font lacks it")
    ]
    found = {
        name: np.asarray(split.images.load(row))[0, :2].tolist()
        for split in data.splits.values()
        for (name,), row in zip(split.captions, split.rows, strict=True)
    }
    assert found == {name: [[255] * 3, [30 * i, 0, 0]] for i, name in enumerate(NAMES)}


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(emoji, "DEBIAN_NAMES", Path("absent/emoji-test.txt"))
    Path("font.ttf").write_text("no font")
    with pytest.raises(DiscretaError, match="apt-get install unicode-data"):
        read_captioned("font.ttf")
    write_names(NAMES)
    with pytest.raises(DiscretaError, match="not a font of colour bitmaps"):
        read_captioned("font.ttf")


def test_the_recipe_says_where_to_get_its_font(monkeypatch, cli):
    assert aquarius.Config.load("emoji").data.path == str(emoji.DEBIAN_FONT)
    monkeypatch.setattr(emoji, "DEBIAN_FONT", Path("absent.ttf"))
    error = cli("aquarius", "train", "--config", "emoji", "data.path=absent.ttf")[2]
    assert "apt-get install fonts-noto-color-emoji" in error
