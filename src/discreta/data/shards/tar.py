"""WebDataset shards: tar files in which the members of one sample share a name."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

from discreta.data.folders import IMAGE_SUFFIXES, is_clutter
from discreta.data.shards.images import Sample
from discreta.data.targets import Target
from discreta.errors import DiscretaError, first_line

_LARGEST_TEXT = 2**20


def samples(shard: str, target: Target) -> Iterator[Sample]:
    """Yield each image of a shard. Its place is the offset and the size of its bytes."""
    images: list[tuple[str, tuple[int, int]]] = []
    values: dict[str, dict[str, tuple[str, ...]]] = {}
    try:
        with tarfile.open(shard, "r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                name = member.name.removeprefix("./")
                key, dot, suffix = name.rpartition(".")
                suffix = dot + suffix.lower()
                if not member.isfile() or any(map(is_clutter, name.split("/"))):
                    continue
                if suffix in IMAGE_SUFFIXES:
                    images.append((name, (member.offset_data, member.size)))
                elif suffix in target.suffixes and member.size <= _LARGEST_TEXT:
                    content = archive.extractfile(member).read()  # type: ignore[union-attr]
                    values.setdefault(key, {})[suffix] = _values(f"{shard}/{name}", content, target)
            if Path(shard).stat().st_size < archive.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("unexpected end of data")
    except (OSError, tarfile.TarError) as error:
        raise DiscretaError(
            f"{shard}: not a complete, uncompressed tar file ({first_line(error)}); "
            "fetch it again, or decompress it"
        ) from error
    keys = {name.rpartition(".")[0] for name, _ in images}
    for name, place in images:
        key = name.rpartition(".")[0]
        base = key.rpartition(".")[0]  # of a further image of a sample, such as x.mask.png
        if key not in values and base in keys:
            continue
        found = values.pop(key, None) or values.pop(base, {})
        yield Sample(name, place, next(filter(None, map(found.get, target.suffixes)), ()))
    yield from (Sample(key, None, ()) for key, found in values.items() if any(found.values()))


def _values(name: str, content: bytes, target: Target) -> tuple[str, ...]:
    try:
        text = content.decode("utf-8-sig")
        if name.lower().endswith(".json"):
            return target.of_record(json.loads(text))
    except UnicodeDecodeError:
        raise DiscretaError(f"{name}: this is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise DiscretaError(f"{name}: not valid JSON: {error}") from error
    return target.clean(text.split("\n"))


def fetch(shard: str, offset: int, size: int) -> bytes:
    # Opening takes microseconds, and leaves no position for forked workers to share.
    try:
        with Path(shard).open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise DiscretaError(f"{shard}: {error.strerror}") from error
