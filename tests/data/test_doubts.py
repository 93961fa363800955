"""Folders and files that look like classes or captions, and are sites, masks or boxes."""

import io

import pytest
from laying_out import PNG, TEST, TRAIN, inspect, lay_out, refusal
from PIL import Image

from discreta.data.config import DataSection
from discreta.data.dataset import read_captioned, read_pictures

_mask = Image.new("L", (12, 12))
_mask.paste(255, (2, 2, 8, 8))
_mask.save(MASK := io.BytesIO(), "PNG")


@pytest.mark.parametrize(
    "pattern",
    [
        "{site}/{pet}/0.png",
        "{site}/{pet}/images/0.png",
        "{site}/{site}_day/{pet}/0.png",
        "{site}/{pet}/{site}_{pet}/0.png",
        "{site}/{split}/{pet}/0.png",
        "{split}/{site}/{pet}/0.png",
    ],
)
def test_sites_that_hold_the_same_folders_need_the_key(cli, pattern):
    splits = (TRAIN, TEST) if "split" in pattern else (TRAIN,)
    facts = {
        pattern.format(site=site, pet=pet, split=split): (split, site, pet)
        for site in ("north", "south")
        for pet in ("cat", "dog")
        for split in splits
    }
    lay_out(facts)
    error = refusal(cli, "didicm")
    for level, at in (("outer", 1), ("inner", 2)):
        assert (key := f"data.class_folders={level}") in error
        expected = {path: (own[0], own[at]) for path, own in facts.items()}
        assert inspect(cli, "didicm", "data", key)[0] == expected


@pytest.mark.parametrize("files", ["n/cat n/dog s/cat", "a/abbey a/alley b/bar"])
def test_a_site_that_lacks_a_class_and_an_index_of_initials_need_the_key_too(cli, files):
    lay_out([f"{folder}/0.png" for folder in files.split()])
    assert "data.class_folders=inner" in refusal(cli, "didicm")


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("VOC2012/JPEGImages/{}.jpg", "VOC2012/SegmentationClass/{}.png"),
        ("images/{}.png", "masks/{}_mask.png"),
        ("train/images/{}.png", "train/labels/{}.png"),
        ("images/training/{}.jpg", "annotations/training/{}.png"),
        ("leftImg8bit/train/ulm{0}/u_{0}_leftImg8bit.png",
         "gtFine/train/ulm{0}/u_{0}_gtFine_color.png"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("chest/case{}.png", "lungs/case{}.png"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("model", ["didicm", "aquarius"])
def test_pictures_and_their_masks_are_never_two_classes(cli, model, picture, mask):
    lay_out(map(picture.format, range(3)), {mask.format(n): MASK.getvalue() for n in range(2)})
    assert "segmentation masks" in refusal(cli, model)


@pytest.mark.parametrize("line", ["{n} {sign}", "JPEGImages/{n}.jpg SegmentationClass/{n}.png"])
def test_voc_s_lists_give_no_labels(cli, line):
    names = {"2007_1": 1, "2007_2": -1}
    masks = {f"SegmentationClass/{n}.png": MASK.getvalue() for n in names}
    text = "\n".join(line.format(n=n, sign=sign) for n, sign in names.items())
    lay_out([f"JPEGImages/{n}.jpg" for n in names], {**masks, "ImageSets/cat_train.txt": text})
    assert "segmentation masks" in refusal(cli, "didicm")


@pytest.mark.parametrize(
    "classes",
    [
        "mask no_mask",
        "masks gloves",
        "photos paintings",
        "label valley",
        "mask train",
        "face face_mask",
    ],
)
def test_classes_may_sound_like_masks_and_number_their_files_alike(cli, classes):
    expected = {f"{name}/{n}.png": (TRAIN, name) for name in classes.split() for n in range(2)}
    lay_out(expected)
    assert inspect(cli, "didicm")[0] == expected


def test_masks_inside_classes_or_beside_captions_are_left_out(cli):
    masks = [f"{name}/masks/0.png" for name in ("covid", "normal")]
    expected = {f"{name}/images/0.png": (TRAIN, name) for name in ("covid", "normal")}
    lay_out([*expected, *masks])
    assert inspect(cli, "didicm") == (expected, dict.fromkeys(masks, "the mask of another image"))
    lay_out([], {path.replace(".png", ".txt"): text for path, (_, text) in expected.items()})
    assert inspect(cli, "aquarius")[0] == expected


def test_bare_pictures_keep_their_splits_and_lose_their_masks():
    lay_out(["train/images/0.png", "train/masks/0.png", "test/images/1.png"])
    sizes = {name: len(split) for name, split in read_pictures("data").splits.items()}
    assert sizes == {TRAIN: 1, TEST: 1}


@pytest.mark.parametrize(
    "boxes",
    [
        "0 0.5 0.4 0.2 0.3\n1 0.1 0.1 0.05 0.05",
        "3 0.1 0.1 0.9 0.1 0.9 0.9 0.5 1 0.1 0.9",
        "684,8,273,116,0,0,0,0",
        "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12",
    ],
)
@pytest.mark.parametrize("place", ["images", "labels"])
def test_boxes_are_never_captions(cli, boxes, place):
    lay_out(["images/a.png", "images/b.png"], {f"{place}/a.txt": boxes, f"{place}/b.txt": ""})
    assert "bounding boxes" in refusal(cli, "aquarius")


def test_a_caption_may_be_digits_and_a_stored_run_keeps_its_boxes(cli):
    lay_out([], {"a.png": PNG.getvalue(), "a.txt": "3 1 4 1 5"})
    assert inspect(cli, "aquarius")[0] == {"a.png": (TRAIN, "3 1 4 1 5")}
    lay_out([], {"a.txt": "0 0.5 0.5 1 1"})
    data = read_captioned("data", DataSection(legacy_layouts=True))
    assert data.splits[TRAIN].captions == [("0 0.5 0.5 1 1",)]
