"""What a trunk makes of labelled images, and a cache that keeps it from run to run.

The cache knows an image by its content, so a file may be renamed or moved to another class.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from discreta.console import note, warn
from discreta.data.decoding import Held
from discreta.data.images import FileImages, scan
from discreta.data.labelled import Labelled
from discreta.data.remembering import cache_home
from discreta.didicm.config import PREPARATION
from discreta.didicm.migrations import FEATURES
from discreta.didicm.networks.backbones import OwnTrunk
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import device_of, encoded, prediction_dtype
from discreta.errors import DiscretaError
from discreta.tensor_file import checksum

# A folder's name depends on a later key only if that departs from what its absence meant.
_FIRST_KEYS = ("image_size", "crop", "crop_rule", "interpolation", "mean", "std", "pixel_range")
_UNNAMED = {"page": None, "legacy_pixels": True, "pooling": "all_tokens"}
_SHARD_ROWS = 512
_SHARD_NAME = re.compile(r"[0-9a-f]{24}\.safetensors")


def cached_features(
    model: Classifier, parts: Mapping[str, Labelled], batch_size: int | None = None
) -> dict[str, Tensor]:
    """Return each part's features [N, D], and encode only the images that the cache lacks."""
    folder, by_row = _folder(model), bool(model.config.degrade.noise)
    keys = {name: _keys(data, by_row) for name, data in parts.items()}
    every = [key for listed in keys.values() for key in listed]
    known = dict(_stored(folder, set(every)))
    if missing := sum(key not in known for key in every):
        note(f"encoding {missing:,} of {len(every):,} images; the cache is in {folder.parent}")
    can_write = True
    for name, data in parts.items():
        new = {key: place for place, key in enumerate(keys[name]) if key not in known}
        lacking = data.subset(np.array(list(new.values()), int))
        for shard in _shards(model, lacking, list(new), batch_size):
            known |= shard
            can_write = can_write and _store(folder, shard)
    return {name: torch.stack([known[key] for key in listed]) for name, listed in keys.items()}


def _shards(
    model: Classifier, data: Labelled, keys: list[str], batch_size: int | None
) -> Iterator[dict[str, Tensor]]:
    """Yield the rows some hundreds at a time, so that an interruption loses few."""
    shard: dict[str, Tensor] = {}
    remaining = iter(keys)
    for _, values in encoded(model, data, batch_size, description="encoding"):
        if not values.isfinite().all():
            raise DiscretaError("the backbone's features are not finite; try train.precision=fp32")
        shard |= {next(remaining): row for row in values.cpu()}
        if len(shard) >= _SHARD_ROWS:
            yield shard
            shard = {}
    if shard:
        yield shard


def _folder(model: Classifier) -> Path:
    """Return the folder for these weights and this preparation of the images."""
    config = model.config
    trunk = model.network.get_submodule("trunk")
    keys = config.data.model_dump(mode="json", include=PREPARATION)
    keys["pooling"] = config.model.pooling
    first = {key: keys.pop(key) for key in _FIRST_KEYS}
    recipe = (
        FEATURES.version,
        json.dumps(first, separators=(",", ":")),
        config.degrade.model_dump_json(),
        config.seed if config.degrade.noise else None,
        prediction_dtype(device_of(model), config.train.precision),
        *sorted(item for item in keys.items() if item not in _UNNAMED.items()),
        *(trunk.identity.values() if isinstance(trunk, OwnTrunk) else ()),
    )
    root = cache_home(config.data.cache_dir)
    return root / f"features-{checksum(trunk.state_dict(), repr(recipe))[:24]}"


def _keys(data: Labelled, by_row: bool) -> list[str]:
    images = data.images

    def key(row: int) -> str:
        if not isinstance(images, FileImages):
            picture = images.load(row)
            content = b"%d %d " % picture.size + picture.tobytes()
        elif isinstance(source := images.encoded(row), Held):
            content = source.content
        else:
            try:
                content = Path(source).read_bytes()
            except OSError as error:
                raise DiscretaError(f"{source}: {error.strerror}") from error
        return hashlib.sha256(content).hexdigest()[:24] + (f"-{row}" if by_row else "")

    if isinstance(images, FileImages):
        return list(scan(key, data.rows, "reading"))
    return [key(int(row)) for row in data.rows]  # a user's data set may not suit threads


def _stored(folder: Path, wanted: set[str]) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with suppress(DiscretaError, KeyError):  # a damaged shard's images are encoded again
            if _SHARD_NAME.fullmatch(path.name) and wanted.intersection(
                FEATURES.peek(path)["keys"]
            ):
                tensors, config = FEATURES.read(path)
                yield from zip(config["keys"], tensors["values"].clone(), strict=True)


def _store(folder: Path, shard: Mapping[str, Tensor]) -> bool:
    keys = list(shard)
    tensors = {"values": torch.stack(list(shard.values()))}
    name = hashlib.sha256(" ".join(keys).encode()).hexdigest()[:24]
    try:
        FEATURES.write(folder / f"{name}.safetensors", tensors, {"keys": keys}, reserved=True)
    except DiscretaError as error:
        warn(f"{error}. The run goes on without the cache; data.cache_dir chooses another folder")
        return False
    return True
