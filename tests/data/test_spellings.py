"""Which labels are one class, which are several, and which are absent."""

import csv
import io

import pytest
from laying_out import TRAIN, inspect, lay_out, refusal

from discreta.data.spellings import matching

VERBATIM = "data.verbatim_labels=true"


def label(labels):
    csv.writer(text := io.StringIO()).writerows([("file", "label"), *enumerate(labels)])
    lay_out([f"{i}.png" for i in range(len(labels))], {"labels.csv": text.getvalue()})


def labels_read(cli, *keys):
    images = inspect(cli, "didicm", "data", *keys)[0]
    return [images[f"{i}.png"][1] for i in range(len(images))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("1 1.0 1.00 01 -2.0 -2", "1 1 1 01 -2 -2"),
        ("1.1 1.10 2.0", "1.1 1.10 2.0"),
        ("Cat Cat cat DOG dog dog", "Cat Cat Cat dog dog dog"),
        ("['rust'] ['scab'] rust", "rust scab rust"),
        ("Maße Masse A b", "Maße Masse A b"),
    ],
)
def test_spellings_of_one_label_are_one_class_unless_taken_as_they_are(cli, given, expected):
    label(given.split())
    assert labels_read(cli) == expected.split()
    assert labels_read(cli, VERBATIM) == given.split()


def test_inspect_says_what_it_merged_across_splits(cli):
    lay_out(["train/Cat/0.png", "train/Cat/1.png", "train/dog/0.png", "val/cat/0.png"])
    assert "Cat (also spelt 'cat')" in cli("didicm", "inspect", "data")[1]


def test_single_letters_in_both_cases_need_the_key(cli):
    label("aAb")
    assert VERBATIM in refusal(cli, "didicm")
    assert labels_read(cli, VERBATIM) == list("aAb")


@pytest.mark.parametrize(
    "cell",
    [
        *("rust;scab", "rust | mildew", "rust scab", "rust, scab", "rust/scab", "Rust leaf spot"),
        *("['rust', 'scab']", "['rust' 'scab']", "('a', 'b')", "[3, 4]", "[rust, scab]"),
    ],
)
def test_several_labels_in_a_cell_need_the_key(cli, cell):
    label(["rust", "scab", "leaf spot", cell])
    error = refusal(cli, "didicm")
    assert "several labels" in error
    assert VERBATIM in error
    assert labels_read(cli, VERBATIM)[-1] == cell


def test_tags_that_never_stand_alone_are_several_labels(cli):
    label([f"{sky} primary{rest}" for sky in ("haze", "clear") for rest in ("", " road", " water")])
    assert "several labels" in refusal(cli, "didicm")


def test_a_label_may_hold_a_comma_or_a_space(cli):
    given = ["hot dog", "dog", "maillot", "maillot, tank suit", "T-shirt/top", "[other]"]
    given += [f"{colour} {digit}" for colour in ("red", "green", "blue") for digit in range(9)]
    label(given)
    assert labels_read(cli) == given


@pytest.mark.parametrize(
    ("column", "yes", "no"),
    [("Confidence", 1, "0E+00"), ("present", "TRUE", "no"), ("is_absent", 0, 1)],
)
def test_rows_of_absent_labels_are_left_out_and_counted(cli, column, yes, no):
    rows = [
        ("a", "cat", no),
        ("a", "dog", yes),
        ("b", "cat", yes),
        ("c", "cat", no),
        ("d", "x", no),
    ]
    text = f"ImageID,LabelName,{column}\n" + "\n".join(",".join(map(str, row)) for row in rows)
    lay_out(["a.png", "b.png", "c.png"], {"labels.csv": text})
    images, unused = inspect(cli, "didicm")
    assert images == {"a.png": (TRAIN, "dog"), "b.png": (TRAIN, "cat")}
    assert unused.keys() == {"c.png", "labels.csv, line 2", "labels.csv, line 6"}


def test_other_data_matches_a_model_s_classes_only_where_that_is_unambiguous():
    names = ["CAT", "1.0", "dog", "DOG", "A"]
    assert matching(names, ["cat", "1", "Dog", "dog", "a"]) == {"CAT": 0, "1.0": 1, "dog": 3}


def test_inspect_refuses_a_key_that_it_would_ignore(cli):
    label("ab")
    assert "takes only" in refusal(cli, "didicm", "data", "train.steps=1")
