"""The data sets of `didicm_photos.py`: draws with unequal classes, and wrong labels for them.

apt-get install dataset-fashion-mnist openclipart-png tuxpaint-stamps-default
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from harness import FASHION_MNIST
from PIL.PngImagePlugin import PngImageFile
from sklearn.metrics import roc_auc_score
from torch import Tensor

from discreta.data.dataset import read_labelled
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.didicm.prediction.novelty import NoveltyDetector

CLIP_ART = {  # from the class that gives the most images to the one that gives the fewest
    "icon": ["computer/icons"],
    "flag": ["signs_and_symbols/flags"],
    "person": ["people"],
    "food": ["food"],
    "animal": ["animals"],
    "game": ["recreation/games"],
    "transport": ["transportation"],
    "tool": ["tools"],
    "building": ["buildings"],
    "plant": ["plants"],
}
STAMPS = {
    "mammal": ["animals/mammals"],
    "bird": ["animals/birds"],
    "money": ["symbols/money"],
    "fruit": ["food/fruit"],
    "flower": ["plants/flowers"],
    "vegetable": ["food/vegetables"],
    "household": ["household"],
    "clothes": ["clothes"],
    "vehicle": ["vehicles", "military/vehicles"],
}
COUNTS = np.geomspace(440, 22, 10).round().astype(int)  # 1,498 images


@dataclass(frozen=True)
class PhotoSet:
    pool: Labelled
    """Training images are drawn from these."""
    test: Labelled
    image_size: int
    counts: np.ndarray | None
    """Of each class in a draw. Without them, a draw is 90% of the pool."""
    any_order: bool = False
    """Whether the pool has enough of each class for it to be the largest."""

    def draw(self, seed: int) -> np.ndarray:
        """Return the places in the pool of a training set."""
        generator, labels = np.random.default_rng([seed, 0]), self.pool.labels
        counts = np.bincount(labels) * 9 // 10 if self.counts is None else self.counts
        if self.any_order:
            counts = generator.permutation(counts)
        chosen = [
            generator.permutation(np.flatnonzero(labels == k))[:n] for k, n in enumerate(counts)
        ]
        return np.concatenate(chosen)


def first_of_each(data: Labelled, counts: int | np.ndarray) -> np.ndarray:
    """Return a mask of the first images of each class."""
    places = np.cumsum(data.labels[:, None] == np.arange(len(data.classes)), 0)
    return (places <= counts)[np.arange(len(data)), data.labels]


def fashion() -> PhotoSet:
    splits = read_labelled(FASHION_MNIST).splits
    train, test = splits["train"], splits["test"]
    pool, test = train.subset(first_of_each(train, 500)), test.subset(first_of_each(test, 200))
    return PhotoSet(pool, test, 112, COUNTS, any_order=True)


def clip_art() -> PhotoSet:
    data = _folders(Path("/usr/share/openclipart/png"), CLIP_ART)
    held = first_of_each(data, np.minimum(80, np.bincount(data.labels) - COUNTS * 5 // 4))
    pool = data.subset(~held)
    return PhotoSet(pool.subset(first_of_each(pool, COUNTS + 60)), data.subset(held), 154, COUNTS)


def stamps() -> PhotoSet:
    data = _folders(Path("/usr/share/tuxpaint/stamps"), STAMPS)
    held = first_of_each(data, np.bincount(data.labels) // 3)
    return PhotoSet(data.subset(~held), data.subset(held), 154, None)


SETS = {"Fashion-MNIST": fashion, "Clip art": clip_art, "Stamps": stamps}


def _folders(root: Path, classes: dict[str, list[str]]) -> Labelled:
    """Return the pictures in a fixed, random order. Links, mirrored copies and cartoons are out."""
    found = [
        (str(path), label)
        for label, folders in enumerate(classes.values())
        for folder in folders
        for path in sorted((root / folder).rglob("*.png"))
        if not path.is_symlink() and not any(w in str(path) for w in ("cartoon/", "_mirror"))
        if _is_small(path)
    ]
    paths, labels = zip(
        *(found[i] for i in np.random.default_rng(0).permutation(len(found))), strict=True
    )
    return Labelled.of(FileImages(root, paths), labels, list(classes))


def _is_small(path: Path) -> bool:
    with PngImageFile(path) as image:  # `Image.open` refuses the largest
        return image.width * image.height <= 2_000_000


def with_wrong_labels(
    labels: np.ndarray, share: float, kind: str, features: np.ndarray, seed: int
) -> np.ndarray:
    """Make `share` of the labels wrong.

    The kind "uniform" takes any other class, and "similar" the one whose mean features are nearest.
    """
    generator, count = np.random.default_rng([seed, 1]), labels.max() + 1
    means = np.stack([features[labels == k].mean(0) for k in range(count)])
    distances = np.linalg.norm(means[:, None] - means, axis=2) + np.diag([np.inf] * count)
    chances = {
        "uniform": 1 - np.eye(count),
        "similar": np.eye(count)[distances.argmin(1)],
    }[kind]
    given = labels.copy()
    for i in generator.choice(len(labels), round(share * len(labels)), replace=False):
        given[i] = generator.choice(count, p=chances[labels[i]] / chances[labels[i]].sum())
    return given


def unseen_class(x: Tensor, labels: np.ndarray, test: Tensor, truth: np.ndarray) -> np.ndarray:
    """Return the mean AUROC on a class left out of training: novelty's, and nearest neighbours'."""
    found = []
    for k in np.unique(labels):
        rest = x[labels != k]
        detector = NoveltyDetector.fit(rest, labels[labels != k], rest)
        both = detector, replace(detector, labels=None, moments=None)
        found.append([roc_auc_score(truth == k, each.novelty(test)) for each in both])
    return np.mean(found, 0)
