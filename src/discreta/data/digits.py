"""The demos' data: the 1,797 handwritten digits that ship with scikit-learn."""

import numpy as np

from discreta.data.images import ArrayImages
from discreta.data.labelled import Labelled

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1)}
UNSEEN_PAIRS = ["red three", "green five", "blue eight"]


def digits() -> dict[str, Labelled]:
    """Return 8 x 8 grey digits, with a fixed fifth of them as the test split."""
    from sklearn.datasets import load_digits  # takes a second, and only the demos need it

    data = load_digits()
    images = ArrayImages(np.rint(data.images * (255 / 16)).astype(np.uint8))
    test, train = Labelled.of(images, data.target, list("0123456789")).divide(0.2, [0])
    return {"train": train, "test": test}


def tinted_digits() -> dict[str, Labelled]:
    """Return every digit in every colour on black, in classes such as "red seven"."""
    classes = [f"{colour} {name}" for colour in COLOURS for name in NAMES]
    splits = {}
    for split, grey in digits().items():
        pixels = np.stack([np.asarray(grey.load(i)) for i in range(len(grey))])
        tinted = np.concatenate([pixels * np.array(rgb, np.uint8) for rgb in COLOURS.values()])
        labels = np.concatenate([grey.labels + len(NAMES) * i for i in range(len(COLOURS))])
        splits[split] = Labelled.of(ArrayImages(tinted), labels, classes)
    return splits
