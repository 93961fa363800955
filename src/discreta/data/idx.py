"""The IDX format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from discreta.data.folders import files_in
from discreta.data.images import ArrayImages
from discreta.data.labelled import Labelled
from discreta.errors import DiscretaError
from discreta.files import read_names

FASHION_CLASSES = [
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
]
# IDX files hold no class names, and Fashion-MNIST's are named like MNIST's. Its labels begin so.
_FASHION_STARTS = ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7])


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise DiscretaError(f"{path}: cannot read: {error}") from error
    start = 4 + 4 * dimensions
    if len(data) < start or data[:4] != bytes([0, 0, 8, dimensions]):
        raise DiscretaError(f"{path}: not an IDX file of bytes in {dimensions} dimensions")
    shape = np.frombuffer(data, ">u4", dimensions, offset=4).tolist()
    if len(data) - start != math.prod(shape) or not all(shape):
        raise DiscretaError(f"{path}: truncated: {len(data) - start:,} bytes for shape {shape}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read_idx_splits(folder: Path) -> dict[str, Labelled]:
    """Return the splits of the IDX data set in `folder`, or nothing if it holds none."""
    files: dict[str, dict[str, Path]] = {}
    for path in files_in(folder, ("ubyte", "ubyte.gz")):
        if match := re.search(r"(train|t10k|test)-(images|labels)[-.]idx", path.name):
            files.setdefault(match[1].replace("t10k", "test"), {}).setdefault(match[2], path)
    arrays = {}
    for split, pair in files.items():
        if len(pair) < 2:
            raise DiscretaError(f"{folder}: the {split} split needs an images and a labels file")
        pixels, labels = read_idx(pair["images"], 3), read_idx(pair["labels"], 1)
        if len(pixels) != len(labels):
            raise DiscretaError(f"{pair['labels']}: {len(labels)} labels, {len(pixels)} images")
        arrays[split] = pixels, labels
    if not arrays:
        return {}
    classes = _class_names(folder, [labels for _, labels in arrays.values()])
    return {split: Labelled.of(ArrayImages(x), y, classes) for split, (x, y) in arrays.items()}


def _class_names(folder: Path, labels: list[np.ndarray]) -> list[str]:
    count = max(int(part.max()) for part in labels) + 1
    if (listing := folder / "classes.txt").is_file():
        names = read_names(listing)
        if len(set(names)) != len(names) or len(names) < count:
            raise DiscretaError(f"{listing}: expected {count} different names, one on each line")
        return names
    if count <= 10 and any(part[:10].tolist() in _FASHION_STARTS for part in labels):
        return FASHION_CLASSES
    return [str(label) for label in range(count)]
