"""A colour emoji font as captioned images: its bitmaps, under the names that Unicode gives them.

The test split holds one skin tone of every fourth emoji that has five. A model sees that emoji in
the other tones, and that tone on other emoji, so drawing the two together takes composition.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from discreta.data.layouts.reader import Reading, Unused
from discreta.data.shards import tar
from discreta.data.shards.images import ShardImages
from discreta.data.targets import CAPTIONS
from discreta.errors import DiscretaError, first_line
from discreta.files import read_text

TONES = ["light", "medium-light", "medium", "medium-dark", "dark"]
TONE = re.compile(r"[\w-]+(?= skin tone)")
DEBIAN_FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
DEBIAN_NAMES = Path("/usr/share/unicode/emoji/emoji-test.txt")
_LINE = re.compile(r"^([0-9A-F ]+); fully-qualified *# \S+ (?:E\d+\.\d+ )?(.+?)\s*$", re.MULTILINE)
_AS_A_PICTURE = 0xFE0F  # a hint to the renderer, which fonts leave out of their sequences


def refuse_absent_font(path: str) -> None:
    """Say where to get the font that the recipe `emoji` names, if `path` is that and is absent."""
    if path == str(DEBIAN_FONT) and not DEBIAN_FONT.exists():
        raise DiscretaError(
            f"{path}: no such file. Run: apt-get install fonts-noto-color-emoji unicode-data, "
            f"or set data.path to your own {DEBIAN_FONT.name}"
        )


def from_font(font: Path) -> Reading:
    listing = next(filter(Path.is_file, [font.with_name(DEBIAN_NAMES.name), DEBIAN_NAMES]), None)
    if listing is None:
        raise DiscretaError(
            f"{font}: its emoji need their names. Put Unicode's {DEBIAN_NAMES.name} beside it, or "
            "run: apt-get install unicode-data"
        )
    place_of = _bitmaps(font)
    places = {
        name: place_of([int(point, 16) for point in points.split()])
        for points, name in _LINE.findall(read_text(listing))
    }
    drawn = {name: place for name, place in places.items() if place}
    if not drawn:
        raise DiscretaError(f"{font}: it has none of the emoji that {listing} names")
    held_out = set(_held_out(drawn))
    members = {"train": [name for name in drawn if name not in held_out], "test": sorted(held_out)}
    splits = {}
    for split, names in members.items():
        images = ShardImages(str(font.parent), tar.fetch)
        for name in names:
            images.add(str(font), name, drawn[name])
        if names:
            splits[split] = CAPTIONS.split(images, [(name,) for name in names], str(font))
    lacking = [Unused(f"{font}/{name}", "the font lacks it") for name in places if not places[name]]
    return Reading("an emoji font", splits, [str(listing)], lacking)


def _held_out(names: dict[str, Any]) -> Iterator[str]:
    tones: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if len(found := TONE.findall(name)) == 1:
            tones[TONE.sub("", name)][found[0]] = name
    whole = [own for own in tones.values() if own.keys() == set(TONES)]
    return (own[TONES[number % len(TONES)]] for number, own in enumerate(whole[::4]))


def _bitmaps(path: Path) -> Callable[[list[int]], tuple[int, int] | None]:
    """Return the function from an emoji's code points to the offset and size of its PNG."""
    from fontTools.ttLib import TTFont

    try:
        with TTFont(path) as font:
            strike, glyphs = font["CBDT"].strikeData[-1], font.getBestCmap()
            joined = dict(_ligatures(font))
            pictures = {name: bitmap.imageData for name, bitmap in strike.items()}
    except Exception as error:  # fontTools has no one error for a bad font
        raise DiscretaError(
            f"{path}: not a font of colour bitmaps, as NotoColorEmoji.ttf is ({first_line(error)})"
        ) from error
    content, places, offset = path.read_bytes(), {}, 0
    for name, picture in pictures.items():  # they mostly lie in this order
        if (offset := content.find(picture, offset)) < 0:
            offset = content.index(picture)
        places[name] = offset, len(picture)

    def place_of(points: list[int]) -> tuple[int, int] | None:
        parts = tuple(glyphs.get(point) for point in points if point != _AS_A_PICTURE)
        return places.get(parts[0] if len(parts) == 1 else joined.get(parts))

    return place_of


def _ligatures(font: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    for lookup in font["GSUB"].table.LookupList.Lookup if "GSUB" in font else ():
        for table in (getattr(table, "ExtSubTable", table) for table in lookup.SubTable):
            for first, ligatures in getattr(table, "ligatures", {}).items():
                yield from (((first, *own.Component), own.LigGlyph) for own in ligatures)
