import json
import os
import random
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import didicm_config, picture
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from discreta import DiscretaError
from discreta.data import content, copies
from discreta.data.content import same_data
from discreta.data.labelled import Labelled
from discreta.didicm.data.splits import make_splits
from discreta.didicm.run.workflow import fit


def write(seed=0, count=12):
    """Write files whose names, sizes and labels do not depend on the seed."""
    for i in range(count):
        (folder := Path("data", "ab"[i % 2])).mkdir(parents=True, exist_ok=True)
        picture([seed, i], channel=i % 2).save(folder / f"{i}.bmp")
    time.sleep(0.03)  # a file that has only just changed is not remembered


def fingerprint(path="data", given=None):
    config = didicm_config("run", None if given else path, {"data.cache_dir": "cache"})
    return make_splits(config, given and {"train": Labelled.from_dataset(given)}).fingerprint()


class Augmented:
    def __init__(self, draw, seed=0):
        self.pixels = np.stack([picture([seed, i]) for i in range(12)])
        self.draw = draw
        self.shown = 0

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        self.shown += 1
        return np.roll(self.pixels[index], int(self.draw() > 0.9), axis=0), index % 2


def test_other_pixels_under_the_same_names_are_refused_and_moved_data_resumes():
    write()
    fit(didicm_config("run", "data"))
    shutil.copytree("data", "moved")
    before = Path("data/a/0.bmp").stat()
    picture(99).save("data/a/0.bmp")
    os.utime("data/a/0.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DiscretaError, match="as large as before, but has other pixels"):
        fit(didicm_config("run", "data", {"train.steps": 6}))
    fit(didicm_config("run", "moved", {"train.steps": 6}))
    assert json.loads(Path("run/run.json").read_text())["config"]["train"]["steps"] == 6


def test_other_pixels_in_a_shard_are_other_data():
    def packed(seed):
        write(seed)
        with tarfile.open("shard.tar", "w") as archive:
            for path in sorted(Path("data").glob("*/*.bmp")):
                archive.add(path, path.name)
                Path("label").write_text(path.parent.name)
                archive.add("label", f"{path.stem}.cls")
        return fingerprint("shard.tar")

    assert same_data(packed(0), packed(0))
    assert not same_data(packed(0), packed(1))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: 0,
        random.random,
        np.random.rand,
        lambda: torch.rand(()),
        np.random.default_rng(0).random,
    ],
)
def test_a_dataset_is_known_by_its_pixels_however_it_augments_them(draw):
    dataset = Augmented(draw)
    first = fingerprint(given=dataset)
    assert same_data(first, fingerprint(given=dataset))
    assert same_data(first, fingerprint(given=Augmented(draw)))
    assert not same_data(first, fingerprint(given=Augmented(draw, seed=1)))


def test_a_second_start_reads_only_the_files_that_changed(monkeypatch):
    write()
    first, read = fingerprint(), []
    read_image = content.read_image
    monkeypatch.setattr(content, "read_image", lambda *a: read.append(a[0]) or read_image(*a))
    with monkeypatch.context() as patch:
        patch.delattr(copies, "nearest")
        assert fingerprint() == first
    assert not read
    shutil.copy("data/a/0.bmp", "data/a/2.bmp")
    assert not same_data(first, fingerprint())
    assert [Path(source.name).name for source in read] == ["2.bmp"]


def test_a_dataset_that_lists_its_files_is_remembered_until_they_or_its_transform_change(
    monkeypatch,
):
    monkeypatch.setattr(content, "_PROBES", 2)
    write()
    loaded = []
    folder = ImageFolder("data", loader=lambda path: loaded.append(path) or Image.open(path))
    first = fingerprint(given=folder)
    loaded.clear()
    assert fingerprint(given=folder) == first
    assert len(set(loaded)) == 2
    picture(99).save("data/a/4.bmp")
    second = fingerprint(given=folder)
    folder.transform = lambda image: image.rotate(90)
    halves = [fingerprint(given=Subset(folder, [0, k, 6, 7, 11])) for k in (1, 2)]
    assert len({first, second, fingerprint(given=folder), *halves}) == 5


@pytest.mark.parametrize(
    "damage", [lambda old: old[:100], lambda old: old[:300] + b"x" + old[301:]]
)
def test_a_damaged_cache_changes_nothing(damage):
    write()
    first = fingerprint()
    for path in (files := list(Path("cache").glob("*/*.npz"))):
        path.write_bytes(damage(path.read_bytes()))
    assert len(files) == 2
    assert fingerprint() == first


def test_a_cache_that_cannot_be_written_changes_nothing():
    write()
    first = fingerprint()
    shutil.rmtree("cache")
    Path("cache").touch()
    with pytest.warns(UserWarning, match="cannot write there"):
        assert fingerprint() == first


def test_a_fingerprint_without_content_is_compared_by_names_and_sizes():
    write()
    by_name = "-".join(part.partition(":")[0] for part in fingerprint().split("-"))
    assert same_data(by_name, fingerprint())
    Path("data/a/0.bmp").rename("data/a/00.bmp")
    assert not same_data(by_name, fingerprint())
