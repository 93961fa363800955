import numpy as np
import pytest
import torch
from support import didicm_config, picture, write_classes

from discreta import DiscretaError, didicm
from discreta.didicm.augment import mix, shift_and_flip
from discreta.didicm.config import AugmentSection
from discreta.didicm.preprocessing import Preprocessing
from discreta.didicm.splits import make_splits
from discreta.didicm.workflow import fit
from discreta.training.logs import read_rows


def splits_of(data, keys=None):
    return make_splits(didicm_config("run", data, keys))


def test_carved_splits_are_disjoint_stratified_and_seeded(classes):
    splits = splits_of(classes)
    parts = [splits.train, splits.validation, splits.calibration]
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(60))
    assert [np.bincount(part.labels).tolist() for part in parts] == [[16] * 3, [2] * 3, [2] * 3]
    assert splits_of(classes).fingerprint() == splits.fingerprint()
    assert splits_of(classes, {"seed": 1}).fingerprint() != splits.fingerprint()


def test_the_ratio_applies_first_and_empties_no_class(tmp_path):
    write_classes(tmp_path / "data", ["many"], 40)
    splits = splits_of(write_classes(tmp_path / "data", ["one"], 1), {"data.ratio": 0.25})
    assert len(splits.train) + len(splits.validation) + len(splits.calibration) == 11
    assert set(splits.train.labels) == {0, 1}


def test_a_test_folder_is_neither_validated_nor_calibrated_on(tmp_path):
    write_classes(tmp_path / "test", ["a", "b"], 3)
    write_classes(tmp_path / "train", ["a", "b"], 10)
    splits = splits_of(tmp_path)
    assert splits.validation.images is splits.calibration.images is splits.train.images
    assert (splits.final_name, len(splits.final)) == ("test", 6)


def test_validation_labels_match_by_name_and_must_be_known(tmp_path):
    write_classes(tmp_path / "train", ["a", "b", "c"])
    write_classes(tmp_path / "val", ["c"], 2)
    (tmp_path / "val" / "b").mkdir()
    assert splits_of(tmp_path).validation.labels.tolist() == [2, 2]
    write_classes(tmp_path / "val", ["z"])
    with pytest.raises(DiscretaError, match="classes that training lacks: 'z'"):
        splits_of(tmp_path)


def test_one_class_is_refused(tmp_path):
    with pytest.raises(DiscretaError, match="only one class"):
        splits_of(write_classes(tmp_path, ["a"]))


def test_label_noise_makes_exactly_its_share_of_training_labels_wrong(classes):
    clean, noisy = (splits_of(classes, {"data.label_noise": share}) for share in (0, 0.25))
    assert (clean.train.labels != noisy.train.labels).sum() == 12
    assert np.array_equal(clean.validation.labels, noisy.validation.labels)


def test_a_damaged_image_is_named_before_training_or_skipped_and_counted(tmp_path, capsys):
    data = write_classes(tmp_path / "data", ["a", "b"])
    (data / "a" / "1.png").write_bytes(b"")
    with pytest.raises(DiscretaError, match=r"1\.png: empty file"):
        fit(didicm_config("run", data))
    assert not (tmp_path / "run").exists()
    assert len(fit(didicm_config("run", data, {"data.skip_damaged": True}))[1].train) == 5
    assert "skipped 1 of 8 images" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["imagenet_strong", "imagenet_weak"])
def test_the_imagenet_recipes_train_on_an_odd_batch_larger_than_the_data(recipe, tmp_path):
    data = write_classes(tmp_path / "data", ["a", "b"], 6)
    small = ["model.width=4", "data.image_size=16", "train.steps=2", "train.batch_size=7"]
    small += ["data.ratio=0.5", "optimizer.warmup_steps=2", "train.workers=0"]
    config = didicm.Config.load(recipe, [f"data.path={data}", *small])
    run, splits = fit(config)
    peak = {"imagenet_strong": 3.5e-3, "imagenet_weak": 2e-3 * 2**0.5}[recipe]
    assert (len(splits.train), read_rows(run)[-1]["lr"]) == (4, pytest.approx(peak))
    trained = didicm.Classifier.load(run).config
    assert (trained.diffusion.draws, trained.diffusion.weighting) == (1, "rate")
    assert (trained.diffusion.label_mix, trained.sampler.solver, trained.sampler.start) == (
        0,
        "euler",
        1,
    )


@pytest.mark.parametrize("keys", [{"mixup": 0.8}, {"cutmix": 1.0}])
def test_a_mixed_image_holds_the_share_that_its_label_gets(keys):
    pixels = torch.zeros(2, 16, 16, 3, dtype=torch.uint8)
    pixels[0] = 255
    np.random.seed(0)
    for _ in range(10):
        mixed, share = mix(pixels, AugmentSection(**keys))
        assert (mixed.float().mean((1, 2, 3)) / 255).tolist() == pytest.approx(
            [share, 1 - share], abs=1e-5
        )


def test_shifts_and_flips_move_a_dot_to_every_place_in_reach():
    pixels = torch.zeros(300, 10, 10, 3, dtype=torch.uint8)
    pixels[:, 5, 2] = 1
    moved = shift_and_flip(pixels, AugmentSection(flip=True, shift=0.1))
    places = {tuple(place) for place in moved[..., 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (4, 5, 6) for column in (1, 2, 3, 6, 7, 8)}


@pytest.mark.parametrize("damage", [{"noise": 0.1}, {"blur": 1}, {"jpeg": 10}, {"resolution": 4}])
def test_damage_is_seeded_and_only_the_resolution_reaches_predictions(damage):
    prepare = Preprocessing(didicm.Config(data={"image_size": 12}, degrade=damage))
    image = picture(0)
    assert np.array_equal(prepare(image, 5), prepare(image, 5))
    assert not np.array_equal(prepare(image, 5), image)
    assert np.array_equal(prepare(image), image) != ("resolution" in damage)


def test_a_batch_of_one_trains_where_batch_norm_has_a_single_position(classes):
    run, _ = fit(didicm_config("run", classes, {"train.batch_size": 1}))
    assert np.isfinite(read_rows(run)[-1]["loss"])
