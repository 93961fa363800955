import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from support import picture, write_classes

from discreta import DiscretaError
from discreta.data import dataset
from discreta.files import write_text

CLEAN = "file,label\na.png,01\nb.png,NA\nc.png,None\nd.png,=A1\n"


def read_labelled(path):
    return dataset.read_labelled(path).splits


def names(data):
    return [data.classes[label] for label in data.labels]


def table(content):
    for name in "abcd":
        picture(0).save(f"{name}.png")
    Path("labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labelled(".")


def test_clutter_is_neither_an_image_nor_a_class(tmp_path):
    write_classes(tmp_path, ["cat", "dog", ".ipynb_checkpoints", "__MACOSX", "cat/.thumbs"], 2)
    write_classes(tmp_path, ["runs/old/report"], 1)
    for name in (".DS_Store", "README.md", "cat/._0.png", "cat/Thumbs.db"):
        (tmp_path / name).write_text("x")
    write_text(tmp_path / "runs/old/run.json", "{}")
    (tmp_path / "predictions.csv").write_text("path,label\ncat/0.png,dog\n")
    (tmp_path / "dog" / "loop").symlink_to(tmp_path / "dog")
    assert names(read_labelled(tmp_path)["train"]) == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize("validation", ["val", "Valid", "VALIDATION"])
def test_split_folders_are_found_in_any_letter_case(tmp_path, validation):
    for folder, each in (("Train", 3), (validation, 2), ("test", 1)):
        write_classes(tmp_path / folder, ["a", "b"], each)
    sizes = {name: len(split) for name, split in read_labelled(tmp_path).items()}
    assert sizes == {"train": 6, "validation": 4, "test": 2}


def test_a_class_may_be_called_train(tmp_path):
    write_classes(tmp_path, ["bus", "train"], 1)
    assert names(read_labelled(tmp_path)["train"]) == ["bus", "train"]


@pytest.mark.parametrize("folders", [["."], ["train", "test"]])
def test_images_without_labels_are_refused(tmp_path, folders):
    with pytest.raises(DiscretaError, match="its images have no labels"):
        read_labelled(write_classes(tmp_path, folders))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("file,label", "File Name,LABEL"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",,\n"),
        "My pictures\n\n" + CLEAN,
        CLEAN.replace("a.png", ".\\a.png") + "b.png,NA\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert names(table(content)["train"]) == ["01", "NA", "None", "=A1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "a.png,other\n", "line 6: .* with another label"),
        (CLEAN + "e.png,x\n", "1 of its images .* e.png"),
        (CLEAN.replace("NA", ""), "line 3: the label is empty"),
        (CLEAN.replace("NA", "N,A"), "line 3: more cells"),
        (CLEAN.replace("NA", '"NA'), "check the quotes"),
        (CLEAN.replace("label", "label,class"), "label and class could each be"),
        (CLEAN.replace("label", "kind"), "The columns are: file, kind"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.replace("NA", "é").encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_an_ambiguous_table_names_its_cause(content, message):
    with pytest.raises(DiscretaError, match=message):
        table(content)


def test_a_split_column_is_honoured():
    splits = table("file,label,split\na.png,x,train\nb.png,y,Train\nc.png,y,val\nd.png,x,test")
    found = {name: names(split) for name, split in splits.items()}
    assert found == {"train": ["x", "y"], "validation": ["y"], "test": ["x"]}


def test_idx_files_read_plain_or_compressed_and_not_truncated():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    images = struct.pack(">4I", 0x803, 2, 3, 4) + pixels.tobytes()
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    Path("train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 2) + b"\1\0")
    data = read_labelled(".")["train"]
    assert names(data) == ["1", "0"]
    assert np.array_equal(np.asarray(data.load(1))[..., 0], pixels[1])
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images[:-1]))
    with pytest.raises(DiscretaError, match=r"ubyte\.gz: truncated"):
        read_labelled(".")


@pytest.mark.parametrize("link", ["train/dog", "train/002.Hot_dog", "val", "test"])
def test_a_folder_behind_a_broken_link_is_named(tmp_path, link):
    write_classes(tmp_path / "train", ["a", "b"], 1)
    (tmp_path / link).symlink_to("/unmounted/disk")
    with pytest.raises(DiscretaError, match=f"{link}: a broken link to /unmounted/disk"):
        read_labelled(tmp_path)


@pytest.mark.parametrize("place", ["report", "cat", "."])
def test_a_report_is_never_data_and_hides_none(tmp_path, place):
    write_classes(tmp_path, ["cat", "dog"], 1)
    write_text(tmp_path / place / "report.html", "<p>ours</p>")
    (tmp_path / place / "report.html").write_text("<p>edited</p>")
    picture(0).save(tmp_path / place / "trajectories.png")
    assert names(read_labelled(tmp_path)["train"]) == ["cat", "dog"]


def test_a_class_with_another_program_s_run_json_is_a_class(tmp_path):
    write_classes(tmp_path, ["cat", "dog"], 1)
    (tmp_path / "dog" / "run.json").write_text('{"camera": 3}')
    assert names(read_labelled(tmp_path)["train"]) == ["cat", "dog"]
