"""What looks wrong in the data: labels that the images contradict, and twins across splits."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.didicm.data.splits import Splits
from discreta.didicm.diffusion.wrong_labels import transition_of, wrong_share
from discreta.didicm.migrations import AUDIT
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.features import SKETCH_SIDE, sketch
from discreta.didicm.prediction.inference import infer
from discreta.didicm.probe.agreement import estimate_noise, fit_agreement
from discreta.didicm.probe.linear import label_shares
from discreta.errors import DiscretaError

FILE_NAME = "audit.json"
SHOWN = 24
"""How many entries of each list have thumbnails."""
_SUSPECT = 0.6
# A few wrong labels are too few to estimate and still worth finding, so so many are assumed.
_ASSUMED_COUNT, _ASSUMED_SHARES = 40, (0.03, 0.15)
_SAME_PIXELS, _SAME_FEATURES = 0.995, 0.95
_THUMBNAIL = (112, 112)

Entry = dict[str, Any]


@dataclass(frozen=True)
class Evidence:
    """What is known of one split's images, apart from their labels."""

    logits: Tensor
    """For classes that are equally likely."""
    sketches: Tensor
    features: Tensor | None = None
    """Those of a pretrained trunk. One that was trained here makes a whole class look alike."""
    transition: Tensor | None = None
    """How labels went wrong, if that has been estimated already."""


@dataclass(frozen=True)
class Audit:
    count: int
    """Of the images that were looked at."""
    cross_validated: bool
    """If not, the model has learned the training labels, and so it finds fewer of them wrong."""
    fingerprint: str
    suspects: list[Entry]
    duplicates: list[Entry]
    thumbnails: dict[str, str]
    """PNG files in base 64, by the images' paths."""

    @classmethod
    def of(
        cls,
        splits: Splits,
        evidence: Mapping[str, Evidence],
        source: str | None,
        cross_validated: bool,
    ) -> Self:
        """Audit the splits by the `evidence` of each. `source` is the data's path."""
        parts, places = splits.parts, {}

        def entry(split: str, index: int, prefix: str = "") -> Entry:
            data = parts[split]
            folder = "train" if data.images is splits.train.images else split
            path = _path(data, index, f"{source or 'data'}/{folder}")
            places[path] = data, index
            values = {"path": path, "label": data.classes[data.labels[index]], "split": split}
            return {prefix + key: value for key, value in values.items()}

        suspects = [
            {**entry(split, index), "suggested": data.classes[suggested], "score": score}
            for split, data in parts.items()
            for index, suggested, score in _suspects(evidence[split], data.labels)
        ]
        duplicates = [
            {**entry(later, index), **entry(first, twin, "twin_"), "similarity": similarity}
            for first, later in combinations(parts, 2)
            for index, twin, similarity in _twins(evidence[later], evidence[first])
        ]
        suspects.sort(key=lambda found: -found["score"])
        duplicates.sort(key=lambda found: -found["similarity"])
        shown = [found["path"] for found in suspects[:SHOWN]]
        shown += [found[key] for found in duplicates[:SHOWN] for key in ("path", "twin_path")]
        return cls(
            sum(map(len, parts.values())),
            cross_validated,
            splits.fingerprint(),
            suspects,
            duplicates,
            {path: base64.b64encode(thumbnail(*places[path])).decode() for path in shown},
        )

    @classmethod
    def by_model(cls, classifier: Classifier, splits: Splits) -> Self:
        """Audit the splits by a trained model's own predictions."""
        evidence = {name: _predicted(classifier, data) for name, data in splits.parts.items()}
        return cls.of(splits, evidence, classifier.config.data.path, cross_validated=False)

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

    def __str__(self) -> str:
        return (
            f"labels that look wrong: {len(self.suspects):,} of {self.count:,}; "
            f"near-duplicates across splits: {len(self.duplicates):,}"
        )


def thumbnail(data: Labelled, index: int) -> bytes:
    picture, page = data.load(index), Image.new("RGB", _THUMBNAIL, "white")
    scale = _THUMBNAIL[0] / max(picture.size)
    width, height = (max(1, round(scale * side)) for side in picture.size)
    page.paste(
        picture.resize((width, height)), ((page.width - width) // 2, (page.height - height) // 2)
    )
    page.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def _path(data: Labelled, index: int, folder: str) -> str:
    row = int(data.rows[index])
    return data.images.path(row) if isinstance(data.images, FileImages) else f"{folder}/{row}"


def _predicted(classifier: Classifier, data: Labelled) -> Evidence:
    sketches: list[Tensor] = []
    probs = infer(classifier, data, observe=lambda pixels, _: sketches.append(sketch(pixels))).probs
    logits = torch.from_numpy(probs).clamp_min(1e-6).log()
    if classifier.shares is None:
        logits -= label_shares(data.labels, len(data.classes)).log()
    return Evidence(logits, torch.cat(sketches))


def _suspects(evidence: Evidence, labels: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield the place, a better label and P(wrong) of each label that is probably wrong.

    Each split has its own estimate of the wrong labels, because test labels are often cleaner.
    """
    logits, given = evidence.logits, torch.from_numpy(labels).long()
    shares, transition = label_shares(labels, logits.shape[1]), evidence.transition
    if transition is None:
        transition = estimate_noise(logits, given, shares).transition
    assumed = float(np.clip(_ASSUMED_COUNT / len(labels), *_ASSUMED_SHARES))
    if wrong_share(transition, shares) < assumed:
        transition = transition_of(assumed, torch.ones_like(shares))
    others = fit_agreement(logits, given, shares, transition).clean.double()
    others = others.scatter(1, given[:, None], 0.0)
    scores = others.sum(1).clamp_max(1)
    for index in torch.nonzero(scores > _SUSPECT).flatten().tolist():
        yield index, int(others[index].argmax()), float(scores[index])


def _twins(these: Evidence, those: Evidence) -> Iterator[tuple[int, int, float]]:
    """Yield the place of each of `these` that has a twin, the twin's place, and how alike they are.

    Pixels find a copy that was resized, compressed, brightened or mirrored. Features find one
    that was cropped a little, or the next frame of a film.
    """
    mine, theirs = (_pattern(side.sketches) for side in (these, those))
    tests = [(view.flatten(1), theirs.flatten(1), _SAME_PIXELS) for view in (mine, mine.flip(3))]
    if these.features is not None and those.features is not None:
        mean = those.features.mean(0)
        tests.append((these.features - mean, those.features - mean, _SAME_FEATURES))
    found: dict[int, tuple[float, int]] = {}
    for queries, known, least in tests:
        for index, (similarity, twin) in enumerate(_nearest(queries, known)):
            if similarity >= least:
                found[index] = max(found.get(index, (0, 0)), (min(1.0, similarity), twin))
    return ((index, twin, similarity) for index, (similarity, twin) in sorted(found.items()))


def _pattern(sketches: Tensor) -> Tensor:
    pixels = sketches.float().view(-1, 3, SKETCH_SIDE, SKETCH_SIDE)
    return pixels - pixels.mean((2, 3), keepdim=True)


def _nearest(queries: Tensor, known: Tensor) -> Sequence[tuple[float, int]]:
    """Return each query's largest cosine with a known row, and that row's place."""
    known, size = F.normalize(known).T, max(1, 2**26 // len(known))
    best = [(F.normalize(part) @ known).max(1) for part in queries.split(size)]
    return [pair for b in best for pair in zip(b.values.tolist(), b.indices.tolist(), strict=True)]
