"""Finding copies: how many are found, how many others are taken for copies, and what it costs.

python benchmarks/data_copies.py recall | fashion SHEET.png | scale | photos | resume OLD_SRC

apt-get install dataset-fashion-mnist mate-backgrounds tuxpaint-stamps-default
OLD_SRC is the `src` folder of another checkout, whose resume is the baseline.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from harness import FASHION_MNIST, print_table
from PIL import Image, ImageOps

import discreta
from discreta.data.copies import copies_among, group_copies, without_leaks
from discreta.data.dataset import read_labelled
from discreta.data.decoding import read_image
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled

Change = Callable[[Image.Image], Image.Image]


def jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def scaled(image: Image.Image, factor: float, resampling: int = Image.BICUBIC) -> Image.Image:
    return image.resize([max(1, round(side * factor)) for side in image.size], resampling)


CHANGES: dict[str, Change] = {
    "Mirrored": ImageOps.mirror,
    "Half the size": lambda image: scaled(image, 0.5),
    "70%, nearest pixel": lambda image: scaled(image, 0.7, Image.NEAREST),
    "JPEG 75": lambda image: jpeg(image, 75),
    "JPEG 40": lambda image: jpeg(image, 40),
    "Mirrored, 80%, JPEG 75": lambda image: jpeg(scaled(ImageOps.mirror(image), 0.8), 75),
}


def crops(count: int, size: tuple[int, int]) -> Iterator[Image.Image]:
    """Yield random parts of a dozen nature photos."""
    generator = np.random.default_rng(0)
    paths = sorted(Path("/usr/share/backgrounds/mate/nature").glob("*.jpg"))
    photos = [read_image(path).reduce(2) for path in paths]
    for i in range(count):
        photo = photos[i % len(photos)].rotate(90 * (i // len(photos) % 4), expand=True)
        side = generator.integers(min(photo.size) // 3, min(photo.size))
        x, y = generator.integers(np.subtract(photo.size, side))
        yield photo.resize(size, Image.BILINEAR, (x, y, x + side, y + side))


def stamps(count: int) -> list[Image.Image]:
    """Return photos of animals, plants and food, cut out on white."""
    root = Path("/usr/share/tuxpaint/stamps")
    paths = [
        p for name in ("animals", "plants", "food") for p in sorted((root / name).rglob("*.png"))
    ]
    paths = [p for p in paths if "cartoon" not in p.parts and "_mirror" not in p.name]
    return [read_image(path) for path in paths[:: len(paths) // count][:count]]


def stored(images: list[Image.Image], folder: Path) -> Labelled:
    folder.mkdir()
    paths = [str(folder / f"{i}.bmp") for i in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return Labelled.of(FileImages(folder, paths), [0] * len(paths), ["photo"])


def cpu_seconds(function: Callable[[], object]) -> float:
    def now() -> float:
        return time.process_time() + sum(os.times()[2:4])

    start = now()
    function()
    return now() - start


def recall(folder: Path, _: Path | None) -> None:
    photos = list(crops(100, (320, 240)))
    sets = {
        "Nature, 320 x 240": photos,
        "Cut-out photos": stamps(100),
        "Nature, 32 x 32": [photo.resize((32, 32), Image.LANCZOS) for photo in photos],
    }
    rows = []
    for name, images in sets.items():
        originals, cells, wrong = stored(images, folder / name), [], 0
        for change, make in CHANGES.items():
            found = copies_among(stored([*map(make, images)], folder / (name + change)), originals)
            cells.append(f"{np.mean(found == np.arange(len(images))):.0%}")
            wrong += np.sum((found >= 0) & (found != np.arange(len(images))))
        rows.append([name, *cells, wrong])
    print_table(["Copies found", *CHANGES, "Wrong pairs"], rows)


def fashion(_: Path, sheet: Path) -> None:
    splits, found = read_labelled(FASHION_MNIST).splits, []
    took = cpu_seconds(lambda: found.append(without_leaks(splits)[1]))
    copies = found[0]
    surplus = sum(len(group) - 1 for group in copies.groups)
    print_table(
        ["Images", "Taken for a copy of another", "Left out of training", "CPU seconds"],
        [[sum(map(len, splits.values())), surplus, copies.left_out, f"{took:.1f}"]],
    )
    shown = copies.groups[:: -(-len(copies.groups) // 96)]
    page = Image.new("RGB", (8 * 180, 12 * 90), "white")
    for place, group in enumerate(shown):
        for side, copy in enumerate(group[:2]):
            picture = scaled(copies.images[copy.split].load(copy.row), 3, Image.NEAREST)
            page.paste(picture, (place % 8 * 180 + side * 85, place // 8 * 90))
    page.save(sheet)


def _scratched(count: int) -> Iterator[Image.Image]:
    generator, background = np.random.default_rng(0), next(crops(1, (64, 64)))
    for _ in range(count):
        x, y, *colour = generator.integers([60, 60, 256, 256, 256]).tolist()
        image = background.copy()
        image.paste(tuple(colour), (x, y, x + 4, y + 4))
        yield image


def scale(folder: Path, _: Path | None) -> None:
    kinds = {
        "Photos, each twice": lambda n: [
            v for i in crops(n // 2, (64, 64)) for v in (i, jpeg(i, 75))
        ],
        "One scene with small defects": _scratched,
        "Flat colours": lambda n: (
            Image.new("RGB", (64, 64), (i % 256, i // 256, 9)) for i in range(n)
        ),
    }
    group_copies([stored(kinds["Photos, each twice"](20), folder / "warm")])
    rows = []
    for name, make in kinds.items():
        times, groups = [], []
        for count in (1000, 10_000):
            data = stored(list(make(count)), folder / f"{name}{count}")
            times.append(cpu_seconds(lambda: groups.extend(group_copies([data]))))  # noqa: B023
        cells = [f"{value:.1f}" for value in (*times, times[1] / times[0])]
        rows.append([name, *cells, len(np.unique(groups[1]))])
    print_table(["CPU seconds", "1,000 images", "10,000", "Ratio", "Groups in 10,000"], rows)


def photos(folder: Path, _: Path | None) -> None:
    """Time the pass over the images and the search, beside the whole command with neither."""
    for i, image in enumerate(crops(48, (500, 375))):
        (home := folder / "data" / f"scene {i % 4}").mkdir(parents=True, exist_ok=True)
        for k, version in enumerate([image, ImageOps.mirror(image), scaled(image, 0.8)]):
            version.save(home / f"{i}-{k}.jpg", quality=85)
    splits = read_labelled(folder / "data").splits
    search = cpu_seconds(lambda: without_leaks(splits))  # which the command then remembers
    command = [sys.executable, "-m", "discreta", "didicm", "train", "--config", "photos"]
    rest = cpu_seconds(lambda: subprocess.run([*command, "data.path=data"], cwd=folder, check=True))
    print_table(
        ["CPU seconds of finding copies", "Of the rest of the command", "Added"],
        [[f"{search:.1f}", f"{rest:.1f}", f"{search / rest:.1%}"]],
    )


_START = """
import sys, time
from discreta.didicm import Config
from discreta.didicm.data.splits import make_splits
start = time.process_time()
splits = make_splits(Config().updated({"data.path": sys.argv[1]}))
splits.fingerprint()
for part in splits.parts.values():
    part.checked(skip_damaged=False)
print(time.process_time() - start)
"""


def resume(folder: Path, old_source: Path) -> None:
    """Time what a start does for each image: list, check, split and fingerprint."""
    data = read_labelled(FASHION_MNIST).splits["train"]
    for i in range(20_000):
        (home := folder / "data" / str(data.labels[i])).mkdir(parents=True, exist_ok=True)
        data.load(i).save(home / f"{i}.jpg")

    def start(source: Path) -> float:
        command = [sys.executable, "-c", _START, folder / "data"]
        return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}))

    source = Path(discreta.__file__).parents[1]
    first = start(source)
    old, new = np.min([[start(old_source), start(source)] for _ in range(2)], axis=0)
    print_table(
        ["CPU seconds for 20,000 files", "A resume", "The baseline's", "Ratio"],
        [[f"first start {first:.1f}", f"{new:.2f}", f"{old:.2f}", f"{new / old:.2f}"]],
    )


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (recall, fashion, scale, photos, resume)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("path", nargs="?", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
        benchmarks[arguments.benchmark](Path(scratch), arguments.path)
