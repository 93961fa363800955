"""Splits that files list, in the forms that public data sets have."""

import json

import numpy as np
import pytest
from laying_out import TEST, TRAIN, VAL, inspect, lay_out, refusal
from scipy.io import savemat

from discreta.data.config import DataSection
from discreta.data.dataset import read_labelled

SPLITS = {"1": TRAIN, "2": TRAIN, "3": VAL, "4": TEST}
CLASSES = ("hot dog", "train")  # the second is a vehicle


def images(pattern="images/{c}/{n}.jpg", without_validation=False, label="{c}"):
    return {
        pattern.format(c=c, n=n, i=i, a=c[0]): (
            TRAIN if without_validation and split == VAL else split,
            label.format(c=c, i=i),
        )
        for i, c in enumerate(CLASSES)
        for n, split in SPLITS.items()
    }


def lines(pattern, numbers, **words):
    rows = (
        pattern.format(c=c, n=n, i=i, a=c[0], **{k: v[int(n) - 1] for k, v in words.items()})
        for i, c in enumerate(CLASSES)
        for n in numbers
    )
    return "\n".join(rows) + "\n"


def three(name, line, words=("train", "val", "test")):
    parts = zip(words, ("12", "3", "4"), strict=True)
    return {name.format(word): lines(line, numbers) for word, numbers in parts}


def two(name, line, words=("train", "test")):
    return {name.format(w): lines(line, n) for w, n in zip(words, ("123", "4"), strict=True)}


def cub(root=""):
    return {
        f"{root}images.txt": lines("{i}{n} {c}/{n}.jpg", "1234"),
        f"{root}train_test_split.txt": lines("{i}{n} {flag}", "1234", flag="1110"),
        f"{root}image_class_labels.txt": lines("{i}{n} {i}", "1234"),
    }


TWO = images(without_validation=True)
MASKS = {f"segmentations/{c}/{n}.png": "" for c in CLASSES for n in SPLITS}
OTHER_FOLD = {"labels/train2.txt": lines("{c}/{n}.jpg", "34"), "labels/test2.txt": "train/1.jpg"}
CASES = {
    "Food-101": (
        TWO,
        two("meta/{}.txt", "{c}/{n}")
        | {"meta/test.json": json.dumps({c: [f"{c}/4"] for c in CLASSES}), "meta/classes.txt": "x"},
    ),
    "CUB": (TWO, cub()),
    "CUB with its masks": (TWO, cub() | MASKS),
    "CUB as it unpacks": (images("CUB/images/{c}/{n}.jpg", True), cub("CUB/")),
    "CUB's numbers in a list for each split": (
        images(), {"images.txt": cub()["images.txt"]} | three("{}.txt", "{i}{n}"),
    ),
    "CUB's files with flat images": (
        images("images/p{i}{n}.jpg", True),
        cub() | {"images.txt": lines("{i}{n} p{i}{n}.jpg", "1234")}
        | {"classes.txt": lines("{i} {c}", "1")},
    ),
    "DTD": (images(), three("labels/{}1.txt", "{c}/{n}.jpg") | OTHER_FOLD),
    "MIT Indoor": (TWO, two("{}Images.txt", "{c}/{n}.jpg", ("Train", "Test"))),
    "EuroSAT": (images("2750/{c}/{c}_{n}.jpg"), three("eurosat-{}.txt", "{c}_{n}.jpg")),
    "UCF": (
        TWO,
        {"l/trainlist01.txt": lines("{c}/{n}.jpg {i}", "123")}
        | {"l/testlist01.txt": lines("{c}/{n}.jpg", "4")},
    ),
    "Places": (images("data/{a}/{c}/{n}.jpg"), three("places365_{}.txt", "/{a}/{c}/{n}.jpg {i}")),
    "Caffe's flat images": (
        images("images/{i}{n}.jpg", label="{i}"), three("{}.txt", "{i}{n}.jpg {i}"),
    ),
    "Oxford's pets": (
        images("images/pet{i}_{n}.jpg", True, "{i}"),
        two("annotations/{}.txt", "pet{i}_{n} {i} 2 7", ("trainval", "test"))
        | {f"annotations/trimaps/pet{i}_{n}.png": "" for i in (0, 1) for n in SPLITS},
    ),
    "trainval beside its parts": (
        images(), three("{}.txt", "{c}/{n}") | {"trainval.txt": lines("{c}/{n}", "123")},
    ),
    "held-out lists alone": (
        images("{c}/{n}.jpg"),
        {"validation_list.txt": lines("{c}/{n}.jpg", "3")}
        | {"testing_list.txt": lines("{c}/{n}.jpg", "4")},
    ),
    "another machine's paths": (images(), three("{}.lst", "D:\\sets\\{c}\\{n}.jpg\r")),
    "lists in each class": (
        images("{c}/{n}.jpg"),
        {f"{c}/{s}.txt": "\n".join(f"{n}.jpg" for n in SPLITS if SPLITS[n] == s)
         for c in CLASSES for s in (TRAIN, VAL, TEST)},
    ),
    "CelebA's partition": (
        images(), {"list_eval_partition.txt": lines("{c}/{n}.jpg {part}", "1234", part="0012")},
    ),
    "tables of names": (
        images(), {k: "file\n" + v for k, v in three("splits/{}.csv", "{c}/{n}.jpg").items()},
    ),
    "a table of splits beside classes": (
        images("{c}/{n}.jpg"),
        {"x.csv": "file,split\n" + lines("{c}/{n}.jpg,{s}", "1234", s=list(SPLITS.values()))},
    ),
    "one JSON file": (
        images(),
        {"splits.json": json.dumps({k: v.splitlines() for k, v in three("{}", "{c}/{n}").items()})},
    ),
    "a table of labels with lists": (
        images("images/{i}{n}.jpg"),
        three("{}.txt", "{i}{n}.jpg") | {"labels.csv": "id,label\n" + lines("{i}{n},{c}", "1234")},
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_listed_splits_are_kept(cli, case):
    expected, texts = CASES[case]
    lay_out(expected, texts)
    assert inspect(cli, "didicm")[0] == expected
    templated = {path: split for path, (split, _) in inspect(cli, "aquarius")[0].items()}
    assert templated == {path: split for path, (split, _) in expected.items()}


def test_captioned_images_follow_their_lists(cli):
    texts = {"a.txt": "one", "b.txt": "two", "train.txt": "a.png", "test.txt": "b.png"}
    lay_out(["a.png", "b.png"], texts)
    assert inspect(cli, "aquarius") == ({"a.png": (TRAIN, "one"), "b.png": (TEST, "two")}, {})


def test_what_a_list_lacks_or_has_too_much_is_counted_and_takes_no_namesake(cli):
    texts = two("meta/{}.txt", "{c}/{n}")
    texts["meta/test.txt"] += "pizza/1\n"
    lay_out([*TWO, "images/train/9.jpg"], texts)
    assert inspect(cli, "didicm") == (
        TWO,
        {
            "images/train/9.jpg": "no list of training images names it",
            "meta/test.txt/pizza/1": "it is listed, but is not there",
        },
    )


def test_the_path_of_a_list_chooses_its_fold(cli):
    lay_out(*CASES["DTD"])
    found = inspect(cli, "didicm", "data/labels/train2.txt")[0]
    assert found["images/train/1.jpg"] == (TEST, "train")
    assert found["images/train/4.jpg"] == (TRAIN, "train")


def test_aircraft_s_rival_labels_are_refused_until_one_is_given(cli):
    expected = images("images/100{i}{n}.jpg")
    texts = three("images_{}.txt", "100{i}{n}") | three("images_family_{}.txt", "100{i}{n} F{i}")
    lay_out(expected, texts | three("images_variant_{}.txt", "100{i}{n} {c}"))
    assert "give the path of the right one" in refusal(cli, "didicm")
    assert inspect(cli, "didicm", "data/images_variant_train.txt")[0] == expected


@pytest.mark.parametrize("name", ["train_log.txt", "test_counts.txt", "latest.txt", "test.txt"])
def test_other_text_is_no_list(cli, name):
    lay_out(TWO, {name: "Try these first" if name == "test.txt" else "1 0.5\n2 0.4"})
    assert inspect(cli, "didicm")[0] == {path: (TRAIN, c) for path, (_, c) in TWO.items()}


def test_a_stored_run_still_trains_on_everything():
    lay_out(TWO, cub())
    assert list(read_labelled("data", DataSection(legacy_layouts=True)).splits) == [TRAIN]


@pytest.mark.parametrize("listed", ["test.txt", "test.csv"])
def test_a_list_of_unlabelled_test_images_moves_no_namesake(cli, listed):
    expected = {f"train/{name}/{name}.png": (TRAIN, name) for name in ("1", "2")}
    lay_out([*expected, "test/1.png"], {listed: "file\n1.png"})
    assert inspect(cli, "didicm")[0] == expected


def test_a_list_carves_validation_from_a_training_folder(cli):
    expected = {f"train/{c}/{n}.png": (s, c) for c in "ab" for n, s in enumerate((TRAIN, VAL))}
    expected |= {"test/a/1.png": (TEST, "a")}
    lay_out(expected, {"val.txt": "train/a/1.png\ntrain/b/1.png"})
    assert inspect(cli, "didicm")[0] == expected


def test_numbers_without_their_list_of_images_are_refused(cli):
    lay_out(TWO, cub() | {"images.txt": ""})
    assert "train_test_split.txt: no line gives an image" in refusal(cli, "didicm")


def test_the_matlab_lists_of_stanford_dogs_are_kept(cli):
    expected = images("Images/{c}/{n}.jpg", without_validation=True)
    lay_out(expected)
    for name, text in two("data/{}_list.mat", "{c}/{n}.jpg").items():
        cells = np.array(text.splitlines(), object)[:, None]
        savemat(name, {"file_list": cells, "labels": np.ones((len(cells), 1))})
    assert inspect(cli, "didicm")[0] == expected
