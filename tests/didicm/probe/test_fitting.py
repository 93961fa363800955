import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.estimator_checks import check_estimator

from discreta.didicm import DiDiCMClassifier
from discreta.didicm.diffusion.wrong_labels import transition_of
from discreta.didicm.probe import fitting
from discreta.didicm.probe.agreement import within_quota
from discreta.didicm.probe.fitting import fit_probe
from discreta.didicm.probe.lbfgs import minimize
from discreta.didicm.probe.linear import fit_linear

UNEQUAL = [300, 150, 80, 40, 20]


def blobs(counts, seed, width=24, apart=4.0):
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), width))
    return noise + apart * np.eye(width)[labels], labels


def spoiled(labels, share, to_neighbour=False):
    generator, count = np.random.default_rng(1), labels.max() + 1
    shift = 1 if to_neighbour else generator.integers(1, count, len(labels))
    return np.where(generator.random(len(labels)) < share, (labels + shift) % count, labels)


def test_lbfgs_finds_the_bottom_of_rosenbrock_s_valley():
    def height(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    found = minimize(height, torch.tensor([-1.2, 1], dtype=torch.float64), 60, 1e-14)
    assert found.tolist() == pytest.approx([1, 1], abs=1e-5)


def test_a_fit_with_equal_classes_is_scikit_learn_s_logistic_regression():
    x, y = blobs([40] * 3, 0, width=5, apart=1.5)
    rows, targets = F.pad(torch.tensor(x), (0, 1), value=1).float(), F.one_hot(torch.tensor(y))
    weights = fit_linear(rows, targets.float(), 0.05, True, torch.zeros(3, 6), 100)
    theirs = LogisticRegression(C=1 / (0.05 * len(y)), tol=1e-8).fit(x, y).predict_proba(x)
    assert (rows @ weights.T).softmax(1).numpy() == pytest.approx(theirs, abs=0.01)


@pytest.mark.parametrize(("share", "to_neighbour"), [(0.4, False), (0.25, True)])
def test_wrong_labels_are_counted_found_and_withstood(share, to_neighbour):
    (x, y), test = blobs(UNEQUAL, 0, apart=4.5), blobs([200] * 5, 1, apart=4.5)
    given = spoiled(y, share, to_neighbour)
    ours = DiDiCMClassifier().fit(x, given)
    assert ours.wrong_labels_ == pytest.approx((given != y).mean(), abs=0.05)
    assert (ours.label_proba_.argmax(1) == y).mean() > 0.93
    plain = LogisticRegression(class_weight="balanced", C=0.01).fit(x, given)
    scores = [balanced_accuracy_score(test[1], m.predict(test[0])) for m in (ours, plain)]
    assert scores[0] > scores[1] + 0.04


def test_a_small_class_loses_no_more_images_than_wrong_labels_could_have_brought_it():
    given = torch.tensor([0] * 40 + [1] * 10)
    doubt = torch.cat([torch.ones(40), torch.linspace(0.99, 0.5, 10)])
    clean = torch.stack([doubt, 1 - doubt], 1)
    kept = within_quota(clean, given, transition_of(0.05, torch.ones(2)))
    assert float(kept[40:, 0].sum()) == pytest.approx(0.05 * float(doubt.sum()), abs=0.01)
    assert kept[40:, 0].argmax() == 0
    torch.testing.assert_close(kept[:40], clean[:40])


def test_wrong_labels_are_found_between_two_small_classes_that_lie_far_apart():
    x, y = blobs([40, 40], 0, width=4, apart=12)
    assert np.array_equal(DiDiCMClassifier().fit(x, spoiled(y, 0.15)).label_proba_.argmax(1), y)


@pytest.mark.parametrize("apart", [0, 1.5, 4])
def test_clean_labels_stay_as_they_are_however_hard_the_task(apart):
    x, y = blobs(UNEQUAL, 2, apart=apart)
    fitted = DiDiCMClassifier().fit(x, y)
    assert fitted.wrong_labels_ == 0
    assert np.array_equal(fitted.label_proba_.argmax(1), y)


def test_probabilities_are_those_of_equal_classes_or_of_the_data_s():
    x, y = blobs([900, 100], 0, width=2, apart=1.0)
    middle = [[0.5, 0.5]]
    found = [
        DiDiCMClassifier(balance=b).fit(x, y).predict_proba(middle)[0, 1] for b in (True, False)
    ]
    assert found == pytest.approx([0.5, 0.1], abs=0.04)


def test_out_of_fold_predictions_cannot_learn_random_labels_even_as_they_are_mended():
    features, given = torch.randn(200, 150), torch.arange(200) % 2
    probe = fit_probe(features, given, 2, np.random.default_rng(0), wrong=0.2)
    assert (probe.out_of_fold.argmax(1) == given).float().mean() < 0.6


@pytest.mark.filterwarnings("ignore:Skipping check")
def test_scikit_learn_s_checks_pass(monkeypatch):
    monkeypatch.setattr(fitting, "_PENALTIES", [1e-3])  # the checks make dozens of fits
    check_estimator(DiDiCMClassifier())


@pytest.mark.parametrize("wrong", [-0.1, 0.5, "auto"])
def test_an_impossible_share_of_wrong_labels_is_refused(wrong):
    with pytest.raises(ValueError, match="wrong_labels"):
        DiDiCMClassifier(wrong_labels=wrong).fit(*blobs([5, 5], 0))


def test_two_samples_are_enough_even_if_their_labels_are_doubted():
    fitted = DiDiCMClassifier(wrong_labels=0.1).fit([[0.0], [1.0]], ["a", "b"])
    assert np.isfinite(fitted.predict_proba([[0.5]])).all()
