"""What it costs to see the whole image: each `data.crop_rule` with the recipe `photos`.

python benchmarks/didicm_whole_image.py [--side 224] [--sets centred ...] [--rules native ...]
apt-get install mate-backgrounds tuxpaint-stamps-default

The features are cached, so a second run only fits the heads.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import print_table
from photo_sets import stamps
from PIL import Image, ImageOps
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from discreta.data.labelled import Labelled
from discreta.didicm import Classifier, Config, DiDiCMClassifier
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.prediction.features import cached_features

SEEDS = (0, 1, 2)
RULES = ("timm", "squash", "native", "pad")
SETS = {
    "cut-out": lambda paths: paths,
    "centred": lambda paths: in_scenes(paths, 336, lambda _: 0.5),
    "anywhere": lambda paths: in_scenes(paths, 336, lambda generator: generator.random()),
    "at-an-end": lambda paths: in_scenes(paths, 448, lambda generator: generator.integers(2)),
}
SCENERY = Path("/usr/share/backgrounds/mate/nature")


def in_scenes(
    paths: list[str], length: int, place: Callable[[np.random.Generator], float]
) -> list[Image.Image]:
    """Put each object in a wide or tall photo of `length` x 224, at a `place` from 0 to 1."""
    generator = np.random.default_rng(1)
    photos = [ImageOps.fit(Image.open(path), (900, 600)) for path in sorted(SCENERY.glob("*.jpg"))]
    scenes = []
    for path in paths:
        width, height = generator.permutation([length, 224])
        x, y = generator.integers([900 - width, 600 - height])
        scene = photos[generator.integers(len(photos))].crop((x, y, x + width, y + height))
        subject = ImageOps.contain(Image.open(path).convert("RGBA"), (200, 200))
        room = np.subtract(scene.size, subject.size)
        corner = tuple((room * [place(generator), place(generator)]).astype(int))
        scene.paste(subject, corner, subject)
        scenes.append(scene)
    return scenes


def accuracies(features: np.ndarray, labels: np.ndarray) -> list[float]:
    """Return each seed's top-1 over three folds, with the head of `photos`."""
    found = []
    for seed in SEEDS:
        head = DiDiCMClassifier(wrong_labels=0, random_state=seed)
        folds = StratifiedKFold(3, shuffle=True, random_state=seed)
        found.append(100 * (cross_val_predict(head, features, labels, cv=folds) == labels).mean())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES[:3])
    arguments = parser.parse_args()
    photos = stamps()
    both = photos.pool, photos.test
    paths = [part.images.path(row) for part in both for row in part.rows]
    labels = np.concatenate([part.labels for part in both])
    classes = photos.pool.classes
    keys = {"data.image_size": arguments.side, "model.conditioning": "bayes"}
    config = Config.load("photos").updated(keys)
    network = build_network(config.model, len(classes), arguments.side).eval()

    def row(name: str) -> list[str]:
        images = SETS[name](paths)
        data = Labelled.from_dataset(list(zip(images, labels.tolist(), strict=True)))
        cells = [f"{name}, {len(images)} photos"]
        for rule in arguments.rules:
            model = Classifier(network, classes, config.updated({"data.crop_rule": rule}))
            features = cached_features(model, {name: data})[name]
            found = accuracies(features.numpy(), labels)
            cells.append(f"{np.mean(found):.1f} ± {np.std(found, ddof=1):.1f}")
        return cells

    print_table(["Top-1, %", *arguments.rules], map(row, arguments.sets))


if __name__ == "__main__":
    main()
