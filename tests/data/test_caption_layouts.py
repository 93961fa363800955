import json
from pathlib import Path

import pytest
from support import CAPTIONS, write_captioned, write_classes

from discreta import DiscretaError
from discreta.data.dataset import read_captioned

LAYOUTS = ["jsonl", "csv", "coco", "txt"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_images_and_captions(tmp_path, layout):
    (tmp_path / "README.txt").write_text("My pictures")
    data = read_captioned(write_captioned(tmp_path, layout)).splits["train"]
    found = {Path(data.images.path(i)).name: list(c) for i, c in enumerate(data.captions)}
    assert list(found.items()) == list(CAPTIONS.items())


def test_coco_s_own_layout_gives_both_splits(tmp_path):
    (tmp_path / "annotations").mkdir()
    for name in ("train2017", "val2017"):
        listing = write_captioned(tmp_path / name, "coco") / "captions.json"
        listing.rename(tmp_path / "annotations" / f"captions_{name}.json")
    folders = {
        k: Path(v.images.path(0)).parent.name for k, v in read_captioned(tmp_path).splits.items()
    }
    assert folders == {"train": "train2017", "validation": "val2017"}


def test_class_folders_are_left_to_the_labelled_reader(tmp_path):
    assert read_captioned(write_classes(tmp_path, ["a", "b"])).is_labelled


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_caption_without_an_image_is_counted_and_named(tmp_path, layout):
    (write_captioned(tmp_path, layout) / "p2.png").unlink()
    with pytest.raises(DiscretaError, match=r": \d .*p2\."):
        read_captioned(tmp_path)


@pytest.mark.parametrize("layout", ["jsonl", "csv", "txt"])
def test_an_image_without_a_caption_is_counted_and_named(tmp_path, layout):
    (tmp_path / "extra.png").write_bytes(
        (write_captioned(tmp_path, layout) / "p0.png").read_bytes()
    )
    with pytest.raises(DiscretaError, match=r"1 images have no caption: .*extra\.png"):
        read_captioned(tmp_path)


@pytest.mark.parametrize("name", ["meta.jsonl", "metadata.json", "metadata.jsonl.txt"])
def test_a_misnamed_metadata_file_is_an_error(tmp_path, name):
    (write_captioned(tmp_path, "jsonl") / "metadata.jsonl").rename(name)
    with pytest.raises(DiscretaError, match=r"6 images have no caption.*metadata\.jsonl"):
        read_captioned(tmp_path)


def test_an_unknown_caption_column_lists_the_columns(tmp_path):
    rows = (json.dumps({"file_name": name, "words": "x"}) for name in CAPTIONS)
    (write_captioned(tmp_path, None) / "metadata.jsonl").write_text("\n".join(rows))
    with pytest.raises(DiscretaError, match="The columns are: file_name, words"):
        read_captioned(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_text_that_is_not_utf_8_is_named(tmp_path, encoding):
    (write_captioned(tmp_path, "txt") / "p1.txt").write_text("café", encoding=encoding)
    with pytest.raises(DiscretaError, match=r"p1\.txt: .*save it as UTF-8"):
        read_captioned(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_caption_past_the_limit_is_refused(tmp_path, layout, cli, monkeypatch):
    monkeypatch.setitem(CAPTIONS, "p1.png", ["word " * 30_000])
    status, _, error = cli("aquarius", "inspect", write_captioned(tmp_path / "data", layout))
    assert status == 2
    assert "100,000" in error


def test_coco_keeps_any_number_of_captions_of_one_image_in_order(tmp_path):
    listing = write_captioned(tmp_path, "coco") / "captions.json"
    texts = tuple(map(str, range(50_000)))
    annotations = [{"image_id": 0, "caption": text} for text in texts]
    images = [{"id": 0, "file_name": "p0.png"}]
    listing.write_text(json.dumps({"images": images, "annotations": annotations}))
    assert read_captioned(tmp_path).splits["train"].captions == [texts]
