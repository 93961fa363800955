import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from discreta import DiscretaError
from discreta.didicm.prediction import novelty
from discreta.didicm.prediction.calibration import Calibration
from discreta.didicm.prediction.novelty import NoveltyDetector, references_among


def for_sets(probs, labels):
    return Calibration.of(1.0, probs[np.arange(len(labels)), labels], labels, probs.shape[1])


def test_sets_by_class_cover_a_hard_rare_class_that_plain_sets_miss():
    generator = np.random.default_rng(0)

    def draw(counts):
        labels = np.repeat([0, 1, 2], counts)
        logits = generator.normal(size=(len(labels), 3)) + np.diag([3, 3, 0.5])[labels]
        return softmax(logits, 1), labels

    def coverage(per_class):
        calibration = for_sets(*draw([200, 200, 19]))
        probs, labels = draw([30] * 3)
        sets = calibration.sets(probs, 0.9, per_class)
        return np.reshape([y in s for y, s in zip(labels, sets, strict=True)], (3, -1)).mean(1)

    assert np.mean([coverage(True) for _ in range(200)], 0) == pytest.approx(0.9, abs=0.02)
    assert np.mean([coverage(False) for _ in range(20)], 0)[2] < 0.5


def test_hundreds_of_rare_classes_share_a_threshold_and_are_not_in_every_set():
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(302), [200] * 2 + [2] * 300)
    signal = np.diag([6] * 2 + [4] * 300)[labels]
    held, fresh = softmax(generator.normal(size=(2, 1000, 302)) + signal, 2)
    members = for_sets(held, labels).members(fresh, 0.9, per_class=True)
    covered = members[np.arange(1000), labels]
    assert [covered[:400].mean(), covered[400:].mean()] == pytest.approx([0.9, 0.9], abs=0.05)
    assert members.sum(1).mean() < 3
    stored = Calibration(1.0, np.sort(held[np.arange(1000), labels]), labels)
    assert stored.members(fresh, 0.9, per_class=True)[:, 2:].all()


def test_a_model_without_calibration_labels_refuses_sets_by_class():
    with pytest.raises(DiscretaError, match="too old"):
        Calibration(1.0, np.linspace(0, 1, 20)).sets(np.eye(2), 0.9, per_class=True)


@pytest.fixture
def clouds():
    """Training features with their labels, fresh ones, and both in the detector's space."""
    generator = torch.Generator().manual_seed(0)
    labels = np.arange(900) % 3
    noise = torch.randn(2, 900, 8, generator=generator) * torch.arange(1, 9)
    trained, fresh = (noise + 2 + 9 * torch.eye(8)[labels]).unbind()
    unit = normalize(trained)
    spread = np.sqrt(unit.var(0) + unit.var(0).mean() / 10)
    placed = (normalize((normalize(rows) - unit.mean(0) / 2) / spread) for rows in (trained, fresh))
    return trained, labels, fresh, *placed


def test_novelty_follows_scikit_learn_s_gaussian_process_and_flags_one_in_twenty(clouds):
    trained, labels, fresh, known, asked = clouds
    detector = NoveltyDetector.fit(trained, labels, trained)
    kernel = RBF(np.sqrt((1 - known @ known.T).mean()), "fixed")
    process = GaussianProcessRegressor(kernel, alpha=0.1).fit(known, np.eye(3)[labels])
    means, deviations = process.predict(asked, return_std=True)
    signs = np.stack([2 * np.log(deviations[:, 0]), -np.linalg.norm(means, axis=1)], 1)
    mean, deviation = detector.moments.numpy()
    assert detector.novelty(fresh) == pytest.approx(((signs - mean) / deviation).sum(1), abs=0.02)
    assert (detector.novelty(fresh) > detector.threshold).mean() == pytest.approx(0.05, abs=0.025)


def test_a_stored_detector_without_labels_gives_the_cosine_distance_to_neighbours(clouds):
    trained, _, fresh, known, asked = clouds
    stored = NoveltyDetector(torch.from_numpy(normalize(trained)).half(), 0.1)
    distances, _ = NearestNeighbors(metric="cosine").fit(known).kneighbors(asked, 3)
    assert stored.novelty(fresh) == pytest.approx(distances.mean(1), abs=1e-3)


def test_large_classes_give_way_when_there_are_too_many_references(monkeypatch):
    monkeypatch.setattr(novelty, "MOST_REFERENCES", 23)
    labels = np.repeat([0, 1, 2], [100, 3, 50])
    kept = references_among(labels, np.random.default_rng(0))
    assert np.bincount(labels[kept]).tolist() == [10, 3, 10]
