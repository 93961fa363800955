"""What it costs to see the whole image: squashing and padding against the central crop.

python benchmarks/didicm_whole_image.py      (apt-get install mate-backgrounds, and see photo_sets)
"""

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
SIDE = 112
RULES = ("timm", "squash", "pad")
SCENERY = Path("/usr/share/backgrounds/mate/nature")


def in_scenes(paths: list[str]) -> list[Image.Image]:
    """Put each object in the middle of a 3:2 photo, where the central crop loses nothing of it."""
    generator = np.random.default_rng(0)
    photos = [ImageOps.fit(Image.open(path), (900, 600)) for path in sorted(SCENERY.glob("*.jpg"))]
    scenes = []
    for path in paths:
        width, height = generator.permutation([336, 224])
        x, y = generator.integers([900 - width, 600 - height])
        scene = photos[generator.integers(len(photos))].crop((x, y, x + width, y + height))
        subject = ImageOps.contain(Image.open(path).convert("RGBA"), (200, 200))
        corner = (width - subject.width) // 2, (height - subject.height) // 2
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
    both = stamps().pool, stamps().test
    paths = [part.images.path(row) for part in both for row in part.rows]
    labels, classes = np.concatenate([part.labels for part in both]), both[0].classes
    config = Config.load("photos").updated({"data.image_size": SIDE, "model.conditioning": "bayes"})
    network = build_network(config.model, len(classes), SIDE).eval()
    rows = []
    for name, images in {"Cut out": paths, "In a 3:2 scene": in_scenes(paths)}.items():
        row = [f"{name}, {len(images)} photos"]
        for rule in RULES:
            model = Classifier(network, classes, config.updated({"data.crop_rule": rule}))
            features = torch.cat([values for _, values in encoded(model, images)])
            found = accuracies(features.numpy(), labels)
            row.append(f"{np.mean(found):.1f} ± {np.std(found, ddof=1):.1f}")
        rows.append(row)
    print_table(["Top-1, %", "Central crop", "Squashed", "Padded"], rows)


if __name__ == "__main__":
    main()
