"""Images with one label each."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from discreta.data.carving import Split
from discreta.data.content import joined_fingerprint
from discreta.data.images import DatasetImages, Images
from discreta.data.spellings import matching
from discreta.errors import DiscretaError, first_few


@dataclass(frozen=True)
class Labelled(Split):
    """Images with their labels, as indices into `classes`."""

    labels: np.ndarray
    classes: list[str]

    @classmethod
    def of(cls, images: Images, labels: Sequence[int] | np.ndarray, classes: list[str]) -> Self:
        rows = np.arange(len(images), dtype=np.int32)
        return cls(images, rows, np.asarray(labels, dtype=np.int32), classes)

    @classmethod
    def from_names(cls, images: Images, names: Sequence[str]) -> Self:
        index = {name: i for i, name in enumerate(sorted(set(names)))}
        return cls.of(images, [index[name] for name in names], list(index))

    @classmethod
    def from_dataset(cls, dataset: Any) -> Self:
        """Wrap a torch `Dataset` of (image, label), where a label is a name or an index."""
        images = DatasetImages(dataset)
        targets = getattr(dataset, "targets", None)
        if targets is None or getattr(dataset, "target_transform", None):
            targets = images.targets()
        if isinstance(targets[0], str):
            return cls.from_names(images, targets)
        labels = np.array([int(target) for target in targets])
        while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
            dataset = dataset.dataset  # out of a Subset
        classes = [str(name) for name in getattr(dataset, "classes", range(labels.max() + 1))]
        if labels.min() < 0 or labels.max() >= len(classes):
            raise DiscretaError(f"a data set's labels must lie between 0 and {len(classes) - 1}")
        return cls.of(images, labels, classes)

    @property
    def strata(self) -> np.ndarray:
        return self.labels

    def target(self, index: int) -> str:
        return self.classes[self.labels[index]]

    def load(self, index: int) -> Image.Image:
        return self.images.load(int(self.rows[index]))

    def subset(self, selection: np.ndarray) -> Self:
        return replace(self, rows=self.rows[selection], labels=self.labels[selection])

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Return these images with some classes renamed. Those that get one name become one."""
        spelt = [names.get(name, name) for name in self.classes]
        index = {name: i for i, name in enumerate(dict.fromkeys(spelt))}
        mapping = np.array([index[name] for name in spelt], np.int32)
        return replace(self, labels=mapping[self.labels], classes=list(index))

    def matched_to(self, classes: list[str], what: str) -> Self:
        """Return these images with their labels matched by name to `classes`."""
        index = matching(self.classes, classes)
        used = [self.classes[label] for label in np.unique(self.labels)]
        if unknown := [repr(name) for name in used if name not in index]:
            raise DiscretaError(f"{what} has classes that training lacks: {first_few(unknown)}")
        mapping = np.array([index.get(name, -1) for name in self.classes], np.int32)
        return replace(self, labels=mapping[self.labels], classes=classes)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.classes).encode())
        digest.update(self.labels.astype("<i8").data)
        by_name = digest.copy()
        for row in self.rows.tolist():
            by_name.update(self.images.identity(row))
        digest.update(self.digests.tobytes())
        return joined_fingerprint(by_name.hexdigest(), digest.hexdigest())
