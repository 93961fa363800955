"""What it costs to see the whole image: squashing and padding against the central crop.

python benchmarks/didicm_whole_image.py [--side 224] [--sets cut-out centred anywhere]
apt-get install mate-backgrounds tuxpaint-stamps-default
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from harness import print_table
from photo_sets import stamps
from PIL import Image, ImageOps
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from discreta.didicm import Classifier, Config, DiDiCMClassifier
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.prediction.inference import encoded

SEEDS = (0, 1, 2)
RULES = ("timm", "squash", "pad")
SETS = {
    "cut-out": lambda paths: paths,
    "centred": lambda paths: in_scenes(paths, centred=True),
    "anywhere": lambda paths: in_scenes(paths, centred=False),
}
SCENERY = Path("/usr/share/backgrounds/mate/nature")


def in_scenes(paths: list[str], centred: bool) -> list[Image.Image]:
    """Put each object in a 3:2 photo. Of a centred one, the central crop loses only scenery."""
    generator = np.random.default_rng(0)
    photos = [ImageOps.fit(Image.open(path), (900, 600)) for path in sorted(SCENERY.glob("*.jpg"))]
    scenes = []
    for path in paths:
        width, height = generator.permutation([336, 224])
        x, y = generator.integers([900 - width, 600 - height])
        scene = photos[generator.integers(len(photos))].crop((x, y, x + width, y + height))
        subject = ImageOps.contain(Image.open(path).convert("RGBA"), (200, 200))
        room = np.subtract(scene.size, subject.size)
        corner = tuple(room // 2 if centred else generator.integers(room + 1))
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
        cells = [f"{name}, {len(images)} photos"]
        for rule in RULES:
            model = Classifier(network, classes, config.updated({"data.crop_rule": rule}))
            features = torch.cat([values for _, values in encoded(model, images)])
            found = accuracies(features.numpy(), labels)
            cells.append(f"{np.mean(found):.1f} ± {np.std(found, ddof=1):.1f}")
        return cells

    print_table(["Top-1, %", "Central crop", "Squashed", "Padded"], map(row, arguments.sets))


if __name__ == "__main__":
    main()
