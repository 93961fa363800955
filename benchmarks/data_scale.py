"""The time of `inspect` on 50,000 files, and the memory of reading shards at two sizes."""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from discreta.data.dataset import read_labelled

FILES = 50_000
MANY_CLASSES = 20_000
ROUNDS = 3
IMAGES = 1000
SHARDS = 2
READS = 300


def jpeg(side: int, seed: int = 0) -> bytes:
    pixels = np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


def layouts(root: Path) -> Iterator[tuple[str, str, Path]]:
    """Write each layout, as links to two files, and yield its model, its name and its folder."""

    def write(folder: Path, names: list[str], content: bytes) -> None:
        for name in {(folder / name).parent for name in names}:
            name.mkdir(parents=True, exist_ok=True)
        (folder / names[0]).write_bytes(content)
        for name in names[1:]:
            os.link(f"{folder}/{names[0]}", f"{folder}/{name}")

    write(root / "classes", [f"{i % 100}/{i}.jpg" for i in range(FILES)], jpeg(8))
    yield "didicm", "100 class folders", root / "classes"
    names = [f"class{i % MANY_CLASSES}/{i // MANY_CLASSES}" for i in range(FILES)]
    write(root / "many", [f"images/{name}.jpg" for name in names], jpeg(8))
    yield "didicm", "20,000 class folders", root / "many"
    (root / "many" / "train.txt").write_text("\n".join(names[:MANY_CLASSES]))
    (root / "many" / "test.txt").write_text("\n".join(names[MANY_CLASSES:]))
    yield "didicm", "The same, with lists of splits", root / "many"
    write(root / "table", [f"train/{i}.jpg" for i in range(FILES)], jpeg(8))
    rows = "".join(f"{i},{i % 100}\n" for i in range(FILES))
    (root / "table" / "trainLabels.csv").write_text(f"id,label\n{rows}")
    yield "didicm", "A table of ids", root / "table"
    records = (json.dumps({"file_name": f"train/{i}.jpg", "text": f"a {i}"}) for i in range(FILES))
    (root / "table" / "trainLabels.csv").unlink()
    (root / "table" / "metadata.jsonl").write_text("\n".join(records))
    yield "aquarius", "`metadata.jsonl`", root / "table"
    write(root / "texts", [f"{i}.jpg" for i in range(FILES // 2)], jpeg(8))
    write(root / "texts", [f"{i}.txt" for i in range(FILES // 2)], b"a red bus in the rain")
    yield "aquarius", "Caption files, half of the files", root / "texts"


def inspect_seconds(*arguments: object) -> float:
    command = [sys.executable, "-m", "discreta", *map(str, arguments)]
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def write_shards(folder: Path, kind: str, count: int) -> None:
    """Write the same number of shards at any size, so that each one grows."""
    import pyarrow
    import pyarrow.parquet

    folder.mkdir()
    base = jpeg(160)
    for shard, numbers in enumerate(np.array_split(np.arange(count), SHARDS)):
        # Each has noise in a comment, or parquet would store one image and compress the rest away.
        images = [base[:2] + b"\xff\xfe\x3e\x82" + os.urandom(16_000) + base[2:] for _ in numbers]
        if kind == "parquet":
            cells = [{"bytes": image, "path": f"{i}.jpg"} for i, image in enumerate(images)]
            table = pyarrow.table({"image": cells, "label": numbers % 10})
            pyarrow.parquet.write_table(table, folder / f"{shard}.parquet", row_group_size=100)
            continue
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number, image in zip(numbers, images, strict=True):
                for suffix, content in (("jpg", image), ("cls", b"%d" % (number % 10))):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def read_shards(folder: str) -> None:
    """Index the shards, read images at random and then all in order; print times and the peak."""
    start = time.perf_counter()
    data = read_labelled(folder).splits["train"]
    indexed = time.perf_counter()
    for index in np.random.default_rng(0).integers(len(data), size=READS):
        data.load(index)
    each = (time.perf_counter() - indexed) / READS
    for index in range(len(data)):
        data.images.encoded(index)
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    print(f"{indexed - start:.2f} {each * 1e3:.1f} {peak:.1f}")


def main() -> None:
    from harness import hardware, print_table  # which imports torch, so the readers must not
    from torch import device

    print(hardware(device("cpu")))
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            [f"{FILES:,} files as", "Model", "`inspect`, s", "With `--json`, s"],
            (
                [name, model]
                + [f"{inspect_seconds(model, 'inspect', path, *f):.2f}" for f in ([], ["--json"])]
                for model, name, path in layouts(Path(scratch))
            ),
        )
        rows = []
        for kind in ("tar", "parquet"):
            for count in (IMAGES, 10 * IMAGES):
                write_shards(folder := Path(scratch, f"{kind}-{count}"), kind, count)
                size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
                figures = subprocess.check_output([sys.executable, __file__, folder], text=True)
                rows.append([kind, f"{count:,}", f"{size:.0f}", *figures.split()])
    header = [
        "Shards",
        "Images",
        "On disk, MB",
        "Index, s",
        "A random image, ms",
        "Peak memory, MB",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    read_shards(sys.argv[1]) if sys.argv[1:] else main()
