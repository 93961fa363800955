"""The kernel distance in DINOv2's features: its bias and its interval, and what it notices."""

import argparse

import numpy as np
import torch
from harness import FASHION_MNIST, hardware, print_table
from PIL import Image, ImageFilter

from discreta.aquarius import Config
from discreta.aquarius.evaluation.judges import FeatureJudge
from discreta.aquarius.evaluation.metrics import frechet_distance, kernel_distance
from discreta.data.dataset import read_captioned

POOL, DAMAGED, DRAWS = 600, 100, 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=FASHION_MNIST)
    data, cpu = read_captioned(parser.parse_args().data).splits["test"], torch.device("cpu")
    judge, random = FeatureJudge(Config().evaluation.feature_model, cpu), np.random.default_rng(0)
    images = [data.images.load(int(row)) for row in random.permutation(data.rows)[:POOL]]
    features = judge(images)
    print(hardware(cpu))

    def with_noise(image: Image.Image) -> Image.Image:
        noise = random.normal(0, 8, (image.height, image.width, 1))
        return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))

    first = images[:DAMAGED]
    noisy = judge([with_noise(image) for image in first])
    blurred = judge([image.filter(ImageFilter.GaussianBlur(1)) for image in first])

    rows = []
    for count in (30, 100, 300):
        draws = [
            random.permutation(features)[: 2 * count].reshape(2, count, -1) for _ in range(DRAWS)
        ]
        value, low, high = np.array([list(kernel_distance(*draw).values()) for draw in draws]).T
        frechet = np.mean([frechet_distance(*draw) for draw in draws[:5]])
        mean = f"{value.mean():.3f} ± {value.std() / DRAWS**0.5:.3f}"
        margin, covered = np.mean(high - low) / 2, np.mean((low < 0) & (high > 0))
        rows.append([count, mean, f"± {margin:.2f}", f"{covered:.1%}", f"{frechet:.0f}"])
    print_table(["Images", "Mean", "Interval", "It holds 0", "Fréchet distance"], rows)

    cases = {"Nothing": features[:DAMAGED], "Noise": noisy, "Blur": blurred}
    scores = {name: kernel_distance(x, features[-DAMAGED:]).values() for name, x in cases.items()}
    rows = [[name, "{:.2f} ({:.2f} to {:.2f})".format(*score)] for name, score in scores.items()]
    print_table(["Damage", "Kernel distance"], rows)


if __name__ == "__main__":
    main()
