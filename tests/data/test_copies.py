import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy.spatial.distance import cdist
from sklearn.datasets import load_sample_images
from support import aquarius_config, didicm_config

from discreta import DiscretaError
from discreta.aquarius.data.splits import make_splits as aquarius_splits
from discreta.data import copies
from discreta.data.copies import copies_among, group_copies
from discreta.data.digits import digits
from discreta.data.images import ArrayImages
from discreta.data.labelled import Labelled
from discreta.data.neighbours import nearest
from discreta.didicm.data.splits import make_splits

SCENES = [Image.fromarray(pixels) for pixels in load_sample_images().images]


def photo(number):
    """Return one of 48 different parts of scikit-learn's two photos."""
    x, y = 130 + number // 2 % 6 * 55, 100 + number // 12 * 55
    return SCENES[number % 2].crop((x, y, x + 96, y + 72))


def jpeg(image, quality=75):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def versions(image):
    return [image, ImageOps.mirror(image), jpeg(image.resize((72, 54)), 85)]


def labelled(images, labels=None):
    return Labelled.from_dataset(list(zip(images, labels or ["x"] * len(images), strict=True)))


def count_groups(images, labels=None):
    return len(set(group_copies([labelled(images, labels)])[0]))


def write(root, numbers, make=lambda image: [image]):
    for number in numbers:
        (folder := Path(root, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        for k, image in enumerate(make(photo(number))):
            image.save(folder / f"{number}-{k}.png")


def photos_in(split):
    return {int(Path(split.images.path(row)).stem.partition("-")[0]) for row in split.rows}


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.copy(),
        ImageOps.mirror,
        lambda image: jpeg(image, 60),
        lambda image: jpeg(ImageOps.mirror(image)),
        lambda image: image.resize((48, 36), Image.LANCZOS),
        lambda image: image.resize((67, 50), Image.NEAREST),
        lambda image: jpeg(ImageOps.mirror(image).resize((300, 300), Image.BILINEAR)),
    ],
)
def test_a_changed_copy_is_traced_to_its_photo_and_a_new_photo_to_none(change):
    known = [jpeg(photo(number), 90) for number in range(10)]
    other = [change(image) for image in (*known, photo(10), photo(11))]
    assert copies_among(labelled(other), labelled(known)).tolist() == [*range(10), -1, -1]


def test_a_jpeg_that_is_saved_again_at_its_own_quality_is_a_copy():
    known = [jpeg(photo(number)) for number in range(10)]
    assert copies_among(labelled([*map(jpeg, known)]), labelled(known)).tolist() == [*range(10)]


def test_a_photo_in_twenty_sizes_is_one_group():
    assert count_groups([photo(0).resize((60 + 4 * k, 45 + 3 * k)) for k in range(20)]) == 1


def test_no_two_of_the_demos_digits_are_copies():
    groups = np.concatenate(group_copies(list(digits().values())))
    assert len(set(groups)) == len(groups)


def test_a_mirror_image_under_another_label_is_no_copy_but_the_same_image_is():
    b = Image.new("RGB", (32, 32), "white")
    ImageDraw.Draw(b).text((8, 0), "b", "black", font_size=28)
    assert count_groups([b, ImageOps.mirror(b)], ["b", "d"]) == 2
    assert count_groups([b, ImageOps.mirror(b)], ["b", "b"]) == 1
    assert count_groups([b, jpeg(b)], ["b", "d"]) == 1


def test_flat_images_are_copies_only_in_the_very_same_colour():
    greys = [Image.new("RGB", (20, 20), (level,) * 3) for level in range(256)]
    assert count_groups([*greys, greys[7].resize((30, 30))]) == 256


@pytest.mark.parametrize("save", [lambda image: image, jpeg])
def test_small_defects_on_one_background_are_no_copies_at_a_few_comparisons_each(save, monkeypatch):
    images, calls = [photo(1) for _ in range(100)], []
    for i, image in enumerate(images):
        corner = 8 * (i % 10) + 4, 6 * (i // 10) + 4
        patch = image.crop((*corner, corner[0] + 3, corner[1] + 3)).convert("L")
        image.paste(patch.point(lambda level: (level + 128) % 256), corner)
    compare = copies.compare
    monkeypatch.setattr(copies, "compare", lambda *given: calls.append(1) or compare(*given))
    assert count_groups([*map(save, images), ImageOps.mirror(save(images[5]))]) == 100
    assert len(calls) < 8 * 100


@pytest.mark.parametrize(("count", "scene"), [(4, 1), (40, 0)])
def test_shots_of_one_scene_with_noise_of_their_own_are_no_copies(count, scene):
    noise = np.random.default_rng(0).normal(0, 3, (count, 72, 96, 3))
    shots = (np.asarray(photo(scene)) + noise).clip(0, 255).astype(np.uint8)
    assert count_groups(list(shots)) == count


def test_slowly_changing_frames_do_not_chain():
    frames = [jpeg(Image.blend(photo(0), photo(1), k / 99), 95) for k in range(100)]
    frames = [frame.resize((96 + k, 72)) for k, frame in enumerate(frames)]
    (groups,) = group_copies([labelled(frames)])
    assert 1 < np.bincount(groups).max() < 20


def test_the_trees_find_the_near_neighbour_that_all_pairs_do():
    generator = np.random.default_rng(0)
    points = generator.integers(10, 240, (600, 32))
    points = np.vstack([points, points + generator.integers(-5, 6, points.shape)]).astype(np.uint8)
    expected = (cdist(points, points) + np.diag([np.inf] * 1200)).argmin(axis=1)
    assert np.array_equal(nearest(points, 3)[:, 0], expected)


def test_copies_share_a_carved_split_in_both_models_and_the_ratio_keeps_them_together():
    write("data", range(40), versions)
    splits = make_splits(didicm_config("run", "data", {"data.ratio": 0.5}))
    assert [len(part) for part in splits.parts.values()] == [48, 6, 6]
    assert [len(photos_in(part)) for part in splits.parts.values()] == [16, 2, 2]
    assert np.unique(splits.train.groups, return_counts=True)[1].tolist() == [3] * 16
    assert [len(group) for group in splits.copies.groups] == [3] * 40
    splits = aquarius_splits(aquarius_config("run", "data"))
    assert not photos_in(splits.train) & photos_in(splits.validation)


def test_three_pictures_in_eight_copies_each_leave_two_to_train_on():
    write("data", [0, 2, 4], lambda image: [image] * 8)
    for path in Path("data").rglob("*.png"):
        path.with_suffix(".txt").write_text("a view")
    splits = aquarius_splits(aquarius_config("run", "data"))
    assert (len(splits.train), len(splits.validation)) == (16, 8)


def in_groups(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    images = ArrayImages(np.zeros((len(groups), 1, 1), np.uint8))
    return replace(Labelled.of(images, [0] * len(groups), ["x"]), group_of_row=groups)


def test_whatever_the_sizes_of_the_groups_a_carved_split_leaves_most_images():
    generator = np.random.default_rng(0)
    for seed in range(200):
        data = in_groups(generator.choice([1, 2, 8, 100], generator.integers(2, 30)))
        held, rest = data.divide(0.1, [seed], at_least=2)
        assert 0 < len(held) <= len(rest)


def test_a_placeholder_that_is_half_of_the_data_is_never_held_out():
    data = in_groups([40, *[1] * 39])
    assert {len(data.divide(0.1, [seed])[0]) for seed in range(50)} == {4}


def test_without_the_search_the_splits_are_those_of_as_many_different_images():
    write("copies", range(10), versions)
    write("others", range(30))
    plain = make_splits(didicm_config("run", "copies", {"data.find_copies": False}))
    others = make_splits(didicm_config("run", "others"))
    assert plain.copies is None
    assert np.array_equal(plain.validation.rows, others.validation.rows)


def test_a_copy_stays_only_in_the_last_of_train_validation_and_test(capsys):
    write("data/train", range(12))
    write("data/val", [0, 12, 13, 14], lambda image: versions(image)[1:2])
    write("data/test", [1, 2, 14], lambda image: versions(image)[2:])
    splits = make_splits(didicm_config("run", "data", {"data.calibration_share": 0}))
    assert photos_in(splits.train) == set(range(3, 12))
    assert photos_in(splits.validation) == {0, 12, 13}
    assert photos_in(splits.test) == {1, 2, 14}
    assert splits.copies.left_out == 4
    assert "left out 3 training images" in capsys.readouterr().err
    assert photos_in(aquarius_splits(aquarius_config("run", "data")).train) == set(range(3, 12))


def test_a_file_that_two_tables_name_is_not_trained_on():
    write("data/images", range(8))
    for name, numbers in (("train", range(7)), ("val", [6, 7])):
        rows = [f"images/{'ab'[n % 2]}/{n}-0.png,{'ab'[n % 2]}" for n in numbers]
        Path(f"data/{name}.csv").write_text("\n".join(["file,label", *rows]))
    splits = make_splits(didicm_config("run", "data", {"data.calibration_share": 0}))
    assert photos_in(splits.train) == set(range(6))


def test_a_validation_split_that_is_the_test_split_gives_way_to_a_carved_one():
    write("data/train", range(10))
    write("data/test", range(10, 14))
    shutil.copytree("data/test", "data/val")
    validation = photos_in(make_splits(didicm_config("run", "data")).validation)
    assert len(validation) == 2
    assert validation < set(range(10))


def test_training_images_that_are_all_held_out_too_are_refused():
    write("data/train", range(4))
    shutil.copytree("data/train", "data/test")
    with pytest.raises(DiscretaError, match="every training image has a copy"):
        make_splits(didicm_config("run", "data"))


def test_a_copy_under_another_label_does_not_take_a_class_out_of_training():
    images = [photo(number) for number in (*range(10), 0)]
    given = {"train": labelled(images, ["many"] * 10 + ["one"])}
    for seed in range(5):
        config = didicm_config("run", None, {"data.ratio": 0.6, "seed": seed})
        assert set(make_splits(config, given).train.labels) == {0, 1}
