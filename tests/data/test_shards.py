import io
import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import aquarius_config, didicm_config, picture
from torch.utils.data import DataLoader

from discreta import DiscretaError, aquarius, didicm
from discreta.data.config import DataSection
from discreta.data.dataset import read_captioned, read_labelled
from discreta.data.shards import parquet

NAMES = ["dog", "cat"]


def png(seed, size=(12, 12)):
    picture(seed, size).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def webdataset(path, seeds):
    sample = lambda i: {"png": png(i), "txt": b"photo %d" % i, "cls": b"%d" % (i % 2)}  # noqa: E731
    write_tar(path, {f"./{i}.{end}": v for i in seeds for end, v in sample(i).items()})


def hub(path, seeds, labels=None, size=(12, 12), group=3):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    columns = {
        "image": [{"bytes": png(i, size), "path": f"{i}.png"} for i in seeds],
        "label": labels or [i % 2 for i in seeds],
        "text": [f"photo {i}" for i in seeds],
    }
    info = json.dumps({"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}})
    pq.write_table(pa.table(columns, metadata={"huggingface": info}), path, row_group_size=group)


@pytest.fixture(params=["tar", "parquet"])
def shards(request, tmp_path):
    write, end = {"tar": webdataset, "parquet": hub}[request.param], request.param
    for name, seeds in {"train-0": range(7), "train-1": range(7, 12), "test-0": [12, 13]}.items():
        write(tmp_path / "set" / "data" / f"{name}.{end}", seeds)
    (tmp_path / "set" / "classnames.txt").write_text("\n".join(NAMES))
    picture(0).save(tmp_path / "set" / "cover.png")
    return tmp_path / "set"


def test_shards_give_each_image_with_its_label_and_caption_in_any_order(shards):
    labelled, captioned = read_labelled(shards), read_captioned(shards)
    assert {name: len(split) for name, split in labelled.splits.items()} == {"train": 12, "test": 2}
    assert [Path(item.path).name for item in labelled.unused] == ["cover.png"]
    train = labelled.splits["train"]
    for i in np.random.default_rng(0).permutation(12).tolist():
        assert np.array_equal(train.load(i), picture(i))
        assert train.classes[train.labels[i]] == NAMES[i % 2]
        assert captioned.splits["train"].captions[i] == (f"photo {i}",)
    assert Path(train.images.path(7)).with_suffix("").match("data/train-1.*/7")


class Loaded:
    def __init__(self, images):
        self.images = images

    def __getitem__(self, index):
        return np.array(self.images.load(index))


def test_workers_read_on_from_a_shard_that_their_parent_has_open(shards):
    images, order = read_labelled(shards).splits["train"].images, [1, 2, 9, 0, 11, 4]
    images.load(0)
    forked = DataLoader(
        Loaded(images), None, sampler=order, num_workers=2, multiprocessing_context="fork"
    )
    spawned = pickle.loads(pickle.dumps(images))
    for i, pixels in zip(order, forked, strict=True):
        assert np.array_equal(pixels, picture(i))
        assert np.array_equal(spawned.load(i), picture(i))


def test_both_models_train_on_shards_and_say_how_they_read_them(shards, capsys):
    run = didicm.train(didicm_config("classifier", shards))
    assert json.loads((run / "report" / "metrics.json").read_text())["count"] == 2
    assert (
        "shards; 12 train, 2 test\nclasses: cat, dog\nleft out: 1 file" in capsys.readouterr().err
    )
    assert (aquarius.train(aquarius_config("painter", shards)) / "model").is_dir()


def test_a_truncated_shard_is_named(shards):
    (last,) = shards.glob("data/train-1.*")
    last.write_bytes(last.read_bytes()[:2560])
    with pytest.raises(DiscretaError, match=r"train-1\.\w+: not a complete"):
        read_labelled(shards)


def test_a_fingerprint_survives_a_move_and_a_stamp_notices_a_change(shards):
    before = read_labelled(shards).splits["train"]
    fingerprint, stamp = before.fingerprint(), before.images.stamp(0)
    moved = shards.rename("moved")
    next(moved.glob("data/train-0.*")).touch()
    after = read_labelled(moved).splits["train"]
    assert after.fingerprint() == fingerprint
    assert after.images.stamp(0) != stamp


def test_a_large_row_group_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 2**16)
    cells = [np.random.default_rng(i).bytes(2**13) for i in range(500)]
    table = pa.table({"jpg": cells, "label": ["a"] * 500})
    pq.write_table(
        table, "a.parquet", use_dictionary=False, write_batch_size=8, data_page_size=2**16
    )
    images, before = read_labelled("a.parquet").splits["train"].images, pa.total_allocated_bytes()
    for i in (499, 3, 250, 251):
        assert images.encoded(i).content == cells[i]
        assert pa.total_allocated_bytes() - before < table.nbytes / 5


def test_img2dataset_s_failed_downloads_and_tables_are_accounted_for():
    rows = {"key": ["00", "01"], "caption": ["one", "two"], "jpg": [None, png(1)]}
    pq.write_table(pa.table(rows), "00000.parquet")
    data = read_captioned(".")
    assert data.splits["train"].captions == [("two",)]
    assert [(Path(p).name, why) for p, why in data.unused] == [("00", "the sample has no image")]
    write_tar("00000.tar", {"0.jpg": png(0), "0.json": b'{"caption": "in the tar"}'})
    data = read_captioned(".")
    assert data.splits["train"].captions == [("in the tar",)]
    assert [Path(item.path).name for item in data.unused] == ["00000.parquet"]


def test_the_hub_s_test_split_without_labels_is_left_out():
    hub("default/train/0000.parquet", [0, 1])
    hub("default/test/0000.parquet", [2, 3], labels=[-1, -1])
    data = read_labelled(".")
    assert list(data.splits) == ["train"]
    assert [item.reason for item in data.unused] == ["its images have no labels"]


def test_two_subsets_of_a_hub_data_set_are_not_mixed():
    for subset in ("full", "cropped"):
        hub(f"{subset}/train-0.parquet", [0, 1])
    with pytest.raises(DiscretaError, match="each hold a training split"):
        read_labelled(".")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"a.png": png(0), "a.txt": b"x", "b.png": png(1)},
            r"1 images have no caption: .*tar/b\.png",
        ),
        ({"a.png": png(0), "a.txt": "é".encode("cp1252")}, r"a\.txt: .*save it as UTF-8"),
        ({"a.png": png(0), "a.depth.png": png(1), "a.txt": b"x"}, "two images in one sample"),
        ({"a.png": png(0), "a.txt": b"x " * 2**20}, r"a\.txt: .*limit for a caption"),
        ({"cat/a.png": png(0)}, "If it is an archive of folders, unpack it"),
    ],
)
def test_a_faulty_sample_is_named(members, message):
    write_tar("0.tar", members)
    with pytest.raises(DiscretaError, match=message):
        read_captioned(".")


def test_an_archive_beside_its_unpacked_folders_is_no_shard(classes, tmp_path):
    for folder in classes.iterdir():
        (tmp_path / folder.name).symlink_to(folder)
    Path("download.tar").write_bytes(b"cut short")
    assert read_labelled(tmp_path).layout == "class folders"


def test_a_split_column_in_a_shard_keeps_test_images_out_of_training():
    rows = {
        "img": [png(0), png(1), png(2)],
        "label": list("aba"),
        "split": ["train", "test", "train"],
    }
    pq.write_table(pa.table(rows), "all.parquet")
    splits = read_labelled("all.parquet").splits
    assert {name: len(split) for name, split in splits.items()} == {"train": 2, "test": 1}
    assert np.array_equal(splits["test"].load(0), picture(1))


@pytest.mark.parametrize(
    "names",
    [
        "a.png a.txt b.png b.txt a.png a.txt",
        "v1.0/a.image.png v1.0/a.caption.txt v1.0/b.png v1.0/b.png.txt v1.1/a.png v1.1/a.txt",
        "a.png b.png c.png a.txt b.txt c.txt",
    ],
)
def test_a_sample_is_the_adjacent_members_that_agree_up_to_the_first_dot(names):
    contents = {"png": map(png, range(3)), "txt": (b"photo %d" % i for i in range(3))}
    write_tar("0.tar", [(name, next(contents[name[-3:]])) for name in names.split()])
    train = read_captioned(".").splits["train"]
    assert train.captions == [("photo 0",), ("photo 1",), ("photo 2",)]
    assert all(np.array_equal(train.images.load(i), picture(i)) for i in range(3))


def test_a_stored_run_still_pairs_names_up_to_the_last_dot():
    write_tar("0.tar", {"a.1.png": png(0), "a.1.txt": b"x", "a.2.png": png(1), "a.2.txt": b"y"})
    data = read_captioned(".", DataSection(legacy_layouts=True))
    assert data.splits["train"].captions == [("x",), ("y",)]


def test_the_names_of_class_numbers_are_neither_merged_nor_taken_apart():
    names = ["Cardigan", "cardigan", "mask", "ski", "ski mask"]
    members = {
        f"{i}.{end}": v for i in range(5) for end, v in (("png", png(i)), ("cls", b"%d" % i))
    }
    write_tar("0.tar", members)
    Path("classnames.txt").write_text("\n".join(names))
    assert read_labelled(".").splits["train"].classes == names
