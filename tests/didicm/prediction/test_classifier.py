import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import DEVICES, picture

from discreta import DiscretaError, didicm


@pytest.mark.parametrize("device", DEVICES)
def test_a_moved_model_predicts_paths_pictures_and_arrays_alike(didicm_run, classes, device):
    classifier = didicm.Classifier.load(shutil.copytree(didicm_run / "model", "moved"), device)
    paths = [classes / name / "0.png" for name in classifier.classes]
    probs = classifier.predict_proba(paths)
    assert classifier.predict(paths) == classifier.classes == ["01", "<b>x", "=A1"]
    assert probs.sum(1) == pytest.approx(1, abs=1e-5)
    for form in ([Image.open(p) for p in paths], np.stack([Image.open(p) for p in paths])):
        assert np.array_equal(classifier.predict_proba(form), probs)
    assert [found[0] for found in classifier.predict_sets(paths, 0.99)] == classifier.classes


def test_a_model_that_gives_nan_is_an_error_and_not_a_class(didicm_run):
    classifier = didicm.Classifier.load(didicm_run)
    classifier.network.fc.bias.data.fill_(torch.nan)
    with pytest.raises(DiscretaError, match="not finite"):
        classifier.predict([picture(0)])


def test_bytes_open_files_and_folders_are_images_too(didicm_run, classes):
    classifier, files = didicm.Classifier.load(didicm_run), sorted((classes / "01").iterdir())
    expected = classifier.predict_proba(files)
    for folder in (classes / "01", str(classes / "01"), [classes / "01"]):
        assert np.array_equal(classifier.predict_proba(folder), expected)
    content = files[0].read_bytes()
    with files[0].open("rb") as file:
        for image in (content, [content], file, [io.BytesIO(content)]):
            assert classifier.predict_proba(image) == pytest.approx(expected[:1], abs=1e-5)
