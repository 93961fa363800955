import shutil
from pathlib import Path

import numpy as np
import pytest
from support import didicm_config, picture, write_classes

from discreta import DiscretaError, didicm
from discreta.data.images import ArrayImages
from discreta.data.labelled import Labelled
from discreta.didicm.config import MAX_CLASSES
from discreta.didicm.data.splits import make_splits
from discreta.files import format_csv

NAMES = ["01", "=A1", "café, noir"]


@pytest.fixture
def data():
    return write_classes(Path("data").resolve(), NAMES, 6)


def splits_after(text, data, **keys):
    Path("fixes.csv").write_text(text, newline="")
    return make_splits(didicm_config("run", data, {"data.corrections": "fixes.csv", **keys}))


def moved_or_gone(splits, data):
    """Return the label of each file that no longer has its folder's, or None."""
    labels = {
        Path(part.images.path(row)): part.target(i)
        for part in splits.parts.values()
        for i, row in enumerate(part.rows)
    }
    return {
        path.relative_to(data).as_posix(): labels.get(path)
        for path in data.rglob("*.png")
        if labels.get(path) != path.parent.name
    }


ROWS = [
    ["path", "label", "correct_label"],
    ["=A1/0.png", "=A1", "01"],
    ["01/1.png", "01", "=A1"],
    ["01/2.png", "01", "(drop)"],
    ["01/3.png", "01", "01"],
    ["café, noir/4.png", "café, noir", ""],
]
SAVED = {
    "ours": format_csv(ROWS),
    "a spreadsheet's": "\ufeffPath;label;Correct label;note\r\n=A1\\0.png;=A1;1;\r\n"
    "01\\1.png;1;=A1;sure\r\n01\\2.png;1; (Drop);\r\n01\\3.png;1;1;\r\n;;;\r\n",
    "from before a move": format_csv([ROWS[0], *([f"/old/x/{p}", *r] for p, *r in ROWS[1:])]),
    "two files joined": format_csv(ROWS[:3]) + format_csv(ROWS),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_of_the_file_makes_the_same_decisions_and_changes_no_file(data, form):
    files = {path: path.read_bytes() for path in data.rglob("*.png")}
    splits = splits_after(SAVED[form], data)
    assert moved_or_gone(splits, data) == {"=A1/0.png": "01", "01/1.png": "=A1", "01/2.png": None}
    earlier = np.concatenate([splits.corrections.earlier_labels(p) for p in splits.parts.values()])
    assert sorted(earlier[earlier >= 0]) == [0, 0, 1]
    assert {path: path.read_bytes() for path in data.rglob("*.png")} == files


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("01/9.png,01", r"no image .* matches '01/9.png' \(line 2\)"),
        ("other/01/0.png,01", "no image"),
        ("0.png,01", "could be 01/0.png"),
        ("01/0.png,dog", "line 2: correct_label is 'dog', which is no class"),
        ("01/0.png,01\n01/0.png,(drop)", "line 3: .* in an earlier row"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_refused(data, rows, message):
    with pytest.raises(DiscretaError, match=message):
        splits_after(f"path,correct_label\n{rows}\n", data)


def test_a_file_needs_its_two_columns_but_no_rows(data):
    assert moved_or_gone(splits_after("path,correct_label\n", data), data) == {}
    with pytest.raises(DiscretaError, match="no correct_label column"):
        splits_after("path,suggested\n01/0.png,01\n", data)


def test_a_path_of_other_data_matches_only_if_the_image_is_the_same(data):
    text = f"path,correct_label\n{shutil.copytree(data, data.parent / 'b')}/01/0.png,=A1\n"
    assert moved_or_gone(splits_after(text, data), data) == {"01/0.png": "=A1"}
    picture(99).save("b/01/0.png")
    with pytest.raises(DiscretaError, match="no image"):
        splits_after(text, data)


def test_a_number_that_has_lost_its_zero_is_not_guessed_between_two_classes():
    data = write_classes(Path("data").resolve(), ["01", "1"], 6)
    whole = "path,label,correct_label\n01/0.png,01,1\n"
    assert moved_or_gone(splits_after(whole, data), data) == {"01/0.png": "1"}
    with pytest.raises(DiscretaError, match="could be the class 01 or 1"):
        splits_after(whole.replace(",01,", ",1,"), data)


def test_a_class_that_loses_all_its_images_is_gone(data):
    rows = "".join(f"01/{i}.png,=A1\n" for i in range(6))
    splits = splits_after(f"path,correct_label\n{rows}", data)
    assert splits.train.classes == NAMES[1:]
    assert set(moved_or_gone(splits, data).values()) == {"=A1"}


def test_more_classes_than_the_limit_are_refused_before_any_image_is_read():
    images = ArrayImages(np.empty((MAX_CLASSES + 1, 0, 0), np.uint8))
    train = Labelled.from_names(images, list(map(str, range(len(images)))))
    with pytest.raises(DiscretaError, match="100,001 classes, and the limit is 100,000"):
        make_splits(didicm.Config(), {"train": train})


def test_images_without_files_are_named_by_their_row_and_are_spared_by_label_noise():
    Path("fixes.csv").write_text("path,correct_label\n" + "data/train/0,7\ndata/train/1,7\n")
    keys = {"data.corrections": "fixes.csv", "data.label_noise": 0.99, "model.frozen": True}
    train = make_splits(didicm.Config().updated(keys)).train
    assert train.labels[train.rows < 2].tolist() == [7, 7]
