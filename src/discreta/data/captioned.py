"""Images with one or more captions each."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from discreta.data.carving import Split
from discreta.data.content import joined_fingerprint
from discreta.data.images import DatasetImages
from discreta.data.labelled import Labelled
from discreta.errors import DiscretaError, first_few

CAPTION_TEMPLATE = "a photo of a {}"


@dataclass(frozen=True)
class Captioned(Split):
    captions: list[tuple[str, ...]]

    @classmethod
    def from_labels(cls, data: Labelled, template: str) -> Self:
        captions = [(caption_for(name, template),) for name in data.classes]
        each: list[tuple[str, ...]] = [captions[label] for label in data.labels]
        return cls(data.images, data.rows, each, group_of_row=data.group_of_row)

    @classmethod
    def from_dataset(cls, dataset: Any) -> Self:
        """Wrap a torch `Dataset` of (image, caption) or (image, list of captions)."""
        images = DatasetImages(dataset)
        captions = [clean_captions(target) for target in images.targets()]
        if missing := [i for i, found in enumerate(captions) if not found]:
            raise DiscretaError(f"{len(missing):,} items have no caption: {first_few(missing)}")
        return cls(images, np.arange(len(images)), captions)

    def target(self, index: int) -> str:
        return self.captions[index][0]

    def subset(self, selection: np.ndarray) -> Self:
        indices = np.arange(len(self))[selection]
        return replace(self, rows=self.rows[indices], captions=[self.captions[i] for i in indices])

    def fingerprint(self) -> str:
        by_name = hashlib.sha256()
        by_content = hashlib.sha256(self.digests.tobytes())
        for row, captions in zip(self.rows.tolist(), self.captions, strict=True):
            text = ascii(captions).encode()
            by_name.update(self.images.identity(row) + text)
            by_content.update(text)
        return joined_fingerprint(by_name.hexdigest(), by_content.hexdigest())


def caption_for(class_name: str, template: str) -> str:
    return template.replace("{}", class_name.replace("_", " "))


def clean_captions(value: Any) -> tuple[str, ...]:
    """Return the captions in a text or a list of texts, with white space evened out."""
    if isinstance(value, str):
        return (" ".join(words),) if (words := value.split()) else ()
    texts = value if isinstance(value, list | tuple) else ()
    return tuple(found for text in texts if isinstance(text, str) for found in clean_captions(text))
