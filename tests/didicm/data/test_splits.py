import numpy as np
import pytest
from support import didicm_config, write_classes

from discreta import DiscretaError
from discreta.didicm.data.splits import make_splits
from discreta.didicm.run.workflow import fit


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
    write_classes(tmp_path / "data", ["many", "one"], 1)
    splits = splits_of(tmp_path / "data", {"data.ratio": 0.25})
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
