"""WebDataset shards: tar files in which a sample is the adjacent members that share a key."""

import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from discreta.data.folders import IMAGE_SUFFIXES, is_clutter
from discreta.data.shards.images import Sample
from discreta.data.tables import MAX_CAPTION
from discreta.data.targets import Target, Values
from discreta.errors import DiscretaError, first_line
from discreta.files import as_text, parse_json

_LARGEST_TEXT = 2**20


class _Member(NamedTuple):
    name: str
    place: tuple[int, int] | None
    """The offset and the size of an image."""
    values: Values

    @property
    def key(self) -> str:
        """Its path up to the first dot of its own name."""
        folder, slash, name = self.name.rpartition("/")
        return folder + slash + name.partition(".")[0]


def samples(shard: str, target: Target) -> Iterator[Sample]:
    """Yield each image of a shard. Its place is the offset and the size of its bytes."""
    groups = [(key, list(own)) for key, own in groupby(_members(shard, target), lambda m: m.key)]
    # `tar` packs a folder in any order. With one image for a key, that leaves no doubt.
    images = Counter(key for key, own in groups for member in own if member.place)
    apart: dict[str, list[_Member]] = {}
    for key, own in groups:
        if images[key] == 1 and not any(member.place for member in own):
            apart.setdefault(key, []).extend(own)
    for key, own in groups:
        pictures = [member for member in own if member.place]
        if len(pictures) > 1:
            raise DiscretaError(
                f"{shard}: {pictures[0].name} and {pictures[1].name} are two images in one sample, "
                "for their names agree up to the first dot. Keep one, or rename them. "
                "If this is an archive of folders, unpack it"
            )
        values = _best(own, target)
        if pictures:
            image = pictures[0]
            yield Sample(image.name, image.place, values or _best(apart.get(key, ()), target))
        elif values and key not in apart:
            yield Sample(key, None, ())


def legacy_samples(shard: str, target: Target) -> Iterator[Sample]:
    """Yield the images as `data.legacy_layouts` pairs them: by names up to the last dot."""
    images = []
    texts: dict[str, dict[str, _Member]] = {}
    for member in _members(shard, target):
        key, _, suffix = member.name.rpartition(".")
        if member.place:
            images.append((key, member))
        else:
            texts.setdefault(key, {})[suffix.lower()] = member
    keys = {key for key, _ in images}
    for key, image in images:
        base = key.rpartition(".")[0]  # of a further image of a sample, such as x.mask.png
        if key in texts or base not in keys:
            found = texts.pop(key, None) or texts.pop(base, {})
            yield Sample(image.name, image.place, _best(found.values(), target))
    yield from (Sample(key, None, ()) for key, own in texts.items() if _best(own.values(), target))


def _best(members: Iterable[_Member], target: Target) -> Values:
    """Return what the member of the preferred suffix holds; `x.txt` comes before `x.alt.txt`."""

    def rank(member: _Member) -> tuple[int, int]:
        return target.suffixes.index(_suffix(member.name)), member.name.count(".")

    holders = [member for member in members if member.values]
    return min(holders, key=rank).values if holders else ()


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _members(shard: str, target: Target) -> Iterator[_Member]:
    try:
        with tarfile.open(shard, "r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                name = member.name.removeprefix("./")
                suffix = _suffix(name)
                if not member.isfile() or any(map(is_clutter, name.split("/"))):
                    continue
                if suffix in IMAGE_SUFFIXES:
                    yield _Member(name, (member.offset_data, member.size), ())
                elif suffix in target.suffixes and member.size <= _LARGEST_TEXT:
                    content = archive.extractfile(member).read()  # type: ignore[union-attr]
                    yield _Member(name, None, _values(f"{shard}/{name}", content, target))
                elif suffix in target.suffixes and suffix != ".json":
                    raise DiscretaError(
                        f"{shard}/{name}: {member.size:,} bytes, and the limit for a "
                        f"{target.noun} is {MAX_CAPTION:,} characters; shorten it"
                    )
            if Path(shard).stat().st_size < archive.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("unexpected end of data")
    except (OSError, tarfile.TarError) as error:
        raise DiscretaError(
            f"{shard}: not a complete, uncompressed tar file ({first_line(error)}); "
            "fetch it again, or decompress it"
        ) from error


def _values(name: str, content: bytes, target: Target) -> Values:
    text = as_text(content, name)
    if name.lower().endswith(".json"):
        return target.of_record(parse_json(text, name))
    return target.clean(text.split("\n"))


def fetch(shard: str, offset: int, size: int) -> bytes:
    # Opening takes microseconds, and leaves no position for forked workers to share.
    try:
        with Path(shard).open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise DiscretaError(f"{shard}: {error.strerror}") from error
