"""What looks wrong in the data: labels that the images contradict, and copies."""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from discreta.data.copies import Copies, Copy
from discreta.data.images import FileImages, Images, scan
from discreta.data.labelled import Labelled
from discreta.didicm.data.corrections import Corrections
from discreta.didicm.data.image_paths import ImagePaths
from discreta.didicm.data.preprocessing import BICUBIC, padded
from discreta.didicm.data.splits import Splits
from discreta.didicm.migrations import AUDIT
from discreta.didicm.prediction.calibration import PROBABILITY_FLOOR
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer
from discreta.didicm.probe.agreement import Sample
from discreta.didicm.probe.fitting import first_copies
from discreta.didicm.probe.linear import label_shares
from discreta.didicm.probe.logits import Logits
from discreta.didicm.probe.review import LEAST_IMAGES, Review
from discreta.errors import DiscretaError

FILE_NAME = "audit.json"
SHOWN = 24
"""How many copies, and how many of the model's errors, a report shows."""
MOST_REVIEWED = 5000
"""How many suspects have a picture, and so can be decided in the report."""
_PICTURE_SIDE = 160
_MOST_HELD = 2**26  # logits
_THUMBNAIL_SIDE = 112

Entry = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Audit:
    count: int
    """Of the images that were looked at."""
    cross_validated: bool
    """If not, the model has learned the training labels, and so it finds fewer of them wrong."""
    fingerprint: str
    estimate: float | None
    """The expected number of wrong labels. An audit of an earlier release has none."""
    suspects: list[Entry]
    """As many images as that. The `score` of each is the probability that its label is wrong."""
    compared: bool
    """Whether the images were searched for copies. Earlier releases compared only the splits."""
    duplicates: list[Entry]
    """Pairs of an image that the run uses and a twin, which is a copy of it."""
    thumbnails: dict[str, str]
    """PNG or JPEG files in base 64, by the images' paths."""
    names: dict[str, str] = field(default_factory=dict)
    """Of those images, without the owner's folders. An audit of an earlier release has none."""
    decisions: list[Entry] = field(default_factory=list)
    """Those of `data.corrections`."""
    effect: Entry | None = None
    """A head's accuracy `before` and `after` the decisions, and the `split` that measured it."""

    @classmethod
    def of(
        cls,
        splits: Splits,
        reviews: Mapping[str, Review],
        source: str | None,
        cross_validated: bool,
        effect: Entry | None = None,
    ) -> Self:
        """Audit the splits by the review of each. `source` is the data's path."""
        paths = ImagePaths(splits.parts, source)
        places: dict[str, tuple[Images, int]] = {}

        def entry(images: Images, row: int, label: str, split: str, prefix: str = "") -> Entry:
            path = paths.path(images, row, split)
            places[path] = images, row
            return {f"{prefix}path": path, f"{prefix}label": label, f"{prefix}split": split}

        suspects = [
            {
                **entry(data.images, int(data.rows[i]), data.classes[data.labels[i]], split),
                "suggested": data.classes[int(reviews[split].alternatives.classes[i, 0])],
                "score": float(reviews[split].wrong[i]),
            }
            for split, data in splits.parts.items()
            for i in reviews[split].suspects.tolist()
        ]
        suspects.sort(key=lambda found: -found["score"])
        images = splits.copies.images if splits.copies else {}
        duplicates = [
            {
                **entry(images[copy.split], copy.row, copy.label, copy.split),
                **entry(images[twin.split], twin.row, twin.label, twin.split, "twin_"),
                "left_out": twin.left_out,
            }
            for copy, twin in _pairs(splits.copies)
        ]
        thumbnails = _pictures({s["path"]: places[s["path"]] for s in suspects[:MOST_REVIEWED]})
        for path in (pair[key] for pair in duplicates[:SHOWN] for key in ("path", "twin_path")):
            collection, row = places[path]
            thumbnails[path] = thumbnail(collection.load(row))
        return cls(
            sum(map(len, splits.parts.values())),
            cross_validated,
            splits.fingerprint(),
            sum(review.estimate for review in reviews.values()),
            suspects,
            splits.copies is not None,
            duplicates,
            {path: base64.b64encode(content).decode() for path, content in thumbnails.items()},
            {path: paths.name(path) for path in thumbnails},
            [decision._asdict() for decision in splits.corrections.decisions],
            effect,
        )

    @classmethod
    def by_model(cls, classifier: Classifier, splits: Splits) -> Self:
        """Audit the splits by a trained model's own predictions."""
        sizes = torch.from_numpy(np.bincount(splits.train.labels, None, len(classifier.classes)))
        reviews = {}
        for name, data in splits.parts.items():
            logits = _Predicted(classifier, data, label_shares(splits.train.labels, len(sizes)))
            is_small = math.prod(logits.shape) <= _MOST_HELD
            reviews[name] = reviewed(
                logits[:] if is_small else logits, data, sizes, splits.corrections
            )
        return cls.of(splits, reviews, classifier.config.data.path, cross_validated=False)

    @classmethod
    def read(cls, run: Path | None) -> Self | None:
        """Return the audit that training left in the run's folder, if it left one."""
        if run is None or not (path := run / FILE_NAME).exists():
            return None
        try:
            return cls(**AUDIT.read_json(path))
        except TypeError as error:
            raise DiscretaError(f"{path}: not an audit of Discreta's; delete it") from error

    def write(self, run: Path) -> None:
        AUDIT.write_json(run / FILE_NAME, asdict(self))

    @property
    def on_labels(self) -> str:
        found = len(self.suspects)
        count = f"{self.count:,} labels"
        still = "still " if self.decisions else ""
        if self.estimate is None:
            return f"Of the {count}, {found:,} look wrong."
        if not found:
            return f"Nothing shows that any of the {count} is {still}wrong."
        hits = sum(suspect["score"] for suspect in self.suspects)
        return (
            f"About {found:,} of the {count} ({self.estimate / self.count:.1%}) are {still}wrong, "
            f"by estimate. So many are listed, and about {hits:,.0f} of those should prove wrong."
        )

    @property
    def on_copies(self) -> str:
        if not (self.compared or self.duplicates):
            return "The data was not searched for all its copies."
        left_out = sum(pair["left_out"] for pair in self.duplicates)
        leaks = f" Left out, because their twin is held out: {left_out:,}." if left_out else ""
        return f"Copies found: {len(self.duplicates):,}.{leaks}"

    def __str__(self) -> str:
        return f"{self.on_labels} {self.on_copies}"

    def __repr__(self) -> str:
        return f"<Audit: {self}>"


def reviewed(logits: Logits, data: Labelled, sizes: Tensor, corrections: Corrections) -> Review:
    """Review a split by `logits` for equally likely classes, which had `sizes` in training.

    Each split has its own estimate of the wrong labels, because test labels are often cleaner.
    """
    given = torch.from_numpy(data.labels).long()
    earlier = torch.from_numpy(corrections.earlier_labels(data))
    learnable = sizes[given] >= LEAST_IMAGES
    shares = label_shares(data.labels, len(sizes))
    sample = Sample.of(logits, given, shares, learnable & first_copies(given, data.groups), earlier)
    return Review.of(sample.estimate(), logits, given, learnable & (earlier < 0))


@dataclass(frozen=True)
class _Predicted:
    """A model's logits for equally likely classes."""

    classifier: Classifier
    data: Labelled
    shares: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), len(self.shares)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        part = self.data.subset(torch.arange(len(self))[rows].numpy())
        logits = torch.from_numpy(infer(self.classifier, part).probs)
        logits = logits.clamp_min_(PROBABILITY_FLOOR).log_()
        return logits - self.shares.log() if self.classifier.shares is None else logits


def _pairs(copies: Copies | None) -> list[tuple[Copy, Copy]]:
    """Return one image of each group with each of the others. Those across splits come first."""
    pairs = []
    for group in copies.groups if copies else []:
        used, *others = sorted(group, key=lambda copy: copy.left_out)
        pairs += [(used, other) for other in others]
    return sorted(pairs, key=lambda pair: not pair[1].left_out)


def thumbnail(picture: Image.Image) -> bytes:
    padded(picture, _THUMBNAIL_SIDE, BICUBIC).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def _pictures(places: Mapping[str, tuple[Images, int]]) -> dict[str, bytes]:
    """Return JPEG files, large enough to judge a label by and small enough for thousands."""
    listed = list(places.values())

    def picture(index: int) -> bytes:
        images, row = listed[index]
        small = images.preview(row, _PICTURE_SIDE).convert("RGB")
        small.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        is_enlarged = max(small.size) < _PICTURE_SIDE / 2  # the page would magnify every flaw
        small.save(out := io.BytesIO(), "JPEG", quality=95 if is_enlarged else 75)
        return out.getvalue()

    made: Iterator[bytes] = map(picture, range(len(listed)))
    # Only files are read in threads, which a user's data set may not suit.
    if listed and all(isinstance(images, FileImages) for images, _ in listed):
        made = scan(picture, np.arange(len(listed)), "picturing the suspects")
    return dict(zip(places, made, strict=True))
