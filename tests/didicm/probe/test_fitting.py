import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from discreta.didicm import DiDiCMClassifier
from discreta.didicm.probe import fitting, logits
from discreta.didicm.probe.fitting import fit_probe
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.linear import fit_linear

UNEQUAL = [300, 150, 80, 40, 20]


def blobs(counts, seed, width=24, apart=4.0):
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), width))
    return noise + apart * np.eye(width)[labels], labels


def scattered(counts, seed, width=256, apart=0.45):
    """Classes whose means differ in every feature, as a backbone's do."""
    x, labels = blobs(counts, seed, max(width, len(counts)), apart=0)
    means = np.random.default_rng(99).normal(size=(len(counts), width))
    return x[:, :width] + apart * means[labels], labels


def spoiled(labels, share, to_neighbour=False):
    generator, count = np.random.default_rng(1), labels.max() + 1
    shift = 1 if to_neighbour else generator.integers(1, count, len(labels))
    return np.where(generator.random(len(labels)) < share, (labels + shift) % count, labels)


def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))


def test_a_fit_in_batches_is_scikit_learn_s_logistic_regression(monkeypatch):
    monkeypatch.setattr(logits, "_BATCH", 150)
    x, y = blobs([60, 40, 20], 0, width=5, apart=1.5)
    rows, zeros = F.pad(torch.tensor(x), (0, 1), value=1).float(), torch.zeros(1, 3, 6)
    labels = [SoftLabels.hard(torch.tensor(y), 3)]
    weights = fit_linear(rows, labels, zeros, 0.05, True, zeros, 100, lambda: None)[0]
    theirs = LogisticRegression(C=1 / (0.05 * len(y)), fit_intercept=False, class_weight="balanced")
    expected = theirs.fit(rows, y).predict_proba(rows)
    assert (rows @ weights.T).softmax(1).numpy() == pytest.approx(expected, abs=0.01)


def test_a_few_images_of_one_class_in_another_s_folder_are_all_listed():
    x, y = blobs([35, 30, 30], 0, width=3, apart=30)
    given = np.where(np.arange(len(y)) < 5, 2, y)
    assert sorted(DiDiCMClassifier().fit(x, given).suspects_) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("share", "to_neighbour"), [(0.4, False), (0.25, True)])
def test_wrong_labels_are_counted_found_and_withstood(share, to_neighbour):
    (x, y), test = blobs(UNEQUAL, 0, apart=4.5), blobs([200] * 5, 1, apart=4.5)
    given = spoiled(y, share, to_neighbour)
    ours = DiDiCMClassifier().fit(x, given)
    assert ours.wrong_labels_ == pytest.approx((given != y).mean(), abs=0.05)
    assert len(ours.suspects_) == round(ours.wrong_labels_ * len(y))
    assert (ours.label_proba_.argmax(1) == y).mean() > 0.93
    plain = LogisticRegression(class_weight="balanced", C=0.01).fit(x, given)
    scores = [balanced_accuracy_score(test[1], m.predict(test[0])) for m in (ours, plain)]
    assert scores[0] > scores[1] + 0.04


def test_wrong_labels_are_found_between_two_small_classes_that_lie_far_apart():
    x, y = blobs([40, 40], 0, width=4, apart=12)
    assert np.array_equal(DiDiCMClassifier().fit(x, spoiled(y, 0.15)).label_proba_.argmax(1), y)


@pytest.mark.parametrize("apart", [0, 1.5, 4])
def test_clean_labels_stay_as_they_are_however_hard_the_task(apart):
    x, y = blobs(UNEQUAL, 2, apart=apart)
    fitted = DiDiCMClassifier().fit(x, y)
    assert fitted.wrong_labels_ == 0
    assert np.array_equal(fitted.label_proba_.argmax(1), y)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize(
    "counts", [[1] * 8, [2] * 8, [1, 2] * 100, [40, 40, 40, 1, 2]], ids=lambda c: str(c[-3:])
)
def test_one_or_two_images_a_class_do_no_worse_than_logistic_regression(counts):
    test, gaps = scattered([1000 // len(counts)] * len(counts), 50), []
    for seed in range(1 if len(counts) > 8 else 3):
        x, y = scattered(counts, seed)
        ours, theirs = (model.fit(x, y) for model in (DiDiCMClassifier(), logistic()))
        assert ours.wrong_labels_ == 0
        gaps.append(ours.score(*test) - theirs.score(*test))
    assert min(gaps) > -0.02


def test_a_lone_class_leaves_the_others_probabilities_as_good():
    x, y = scattered([30] * 4 + [1], 0, apart=0.25)
    test, truth = scattered([100] * 4, 1, apart=0.25)
    losses = []
    for kept in (y < 4, y < 5):
        probs = DiDiCMClassifier().fit(x[kept], y[kept]).predict_proba(test)[:, :4]
        losses.append(log_loss(truth, probs / probs.sum(1, keepdims=True)))
    assert losses[1] < losses[0] + 0.03


def test_classes_in_a_row_are_told_apart_although_their_prototypes_are_not():
    y = np.arange(150) % 3
    x = np.random.default_rng(0).normal(size=(150, 2)) + 6 * y[:, None]
    assert DiDiCMClassifier().fit(x, y).score(x, y) > 0.97


def test_probabilities_are_those_of_equal_classes_or_of_the_data_s():
    x, y = blobs([900, 100], 0, width=2, apart=1.0)
    middle = [[0.5, 0.5]]
    found = [
        DiDiCMClassifier(balance=b).fit(x, y).predict_proba(middle)[0, 1] for b in (True, False)
    ]
    assert found == pytest.approx([0.5, 0.1], abs=0.04)


def test_out_of_fold_predictions_cannot_learn_random_labels_from_corrections_or_copies():
    features, given = torch.randn(200, 150).repeat(3, 1), torch.arange(600) % 2
    groups = np.arange(600) % 200
    probe = fit_probe(features, given, 2, np.random.default_rng(0), wrong=0.2, groups=groups)
    assert (probe.out_of_fold[:].argmax(1) == given).float().mean() < 0.6
    assert probe.judged.sum() == 200


def test_thousands_of_classes_never_make_all_the_logits_at_once(monkeypatch):
    sizes, get = [], logits.FoldLogits.__getitem__

    def counted(self, rows):
        sizes.append((found := get(self, rows)).numel())
        return found

    monkeypatch.setattr(logits.FoldLogits, "__getitem__", counted)
    monkeypatch.setattr(logits, "_BATCH", 2**18)
    monkeypatch.setattr(logits, "_LEAST_ROWS", 100)
    means, given = torch.randn(2500, 32), torch.arange(5000) % 2500
    probe = fit_probe(
        means[given] + torch.randn(5000, 32) / 4, given, 2500, np.random.default_rng(0)
    )
    assert (probe.out_of_fold[:100].argmax(1) == given[:100]).all()
    assert max(sizes) <= 2**18


@pytest.mark.filterwarnings("ignore:Skipping check")
def test_scikit_learn_s_checks_pass(monkeypatch):
    monkeypatch.setattr(fitting, "_PENALTIES", [3e-3])  # the checks make dozens of fits
    monkeypatch.setattr(fitting, "_ROUNDS", 1)
    check_estimator(DiDiCMClassifier())


def test_pandas_output_changes_nothing():
    x, y = blobs([10, 10], 0, width=3)
    table = pd.DataFrame(x, columns=list("abc"))
    with sklearn.config_context(transform_output="pandas"):
        probs = (
            make_pipeline(StandardScaler(), DiDiCMClassifier()).fit(table, y).predict_proba(table)
        )
    assert probs == pytest.approx(DiDiCMClassifier().fit(x, y).predict_proba(x), abs=1e-3)


@pytest.mark.parametrize("wrong", [-0.1, 0.5, "auto"])
def test_an_impossible_share_of_wrong_labels_is_refused(wrong):
    with pytest.raises(ValueError, match="wrong_labels"):
        DiDiCMClassifier(wrong_labels=wrong).fit(*blobs([5, 5], 0))


def test_two_samples_are_enough_even_if_their_labels_are_doubted():
    fitted = DiDiCMClassifier(wrong_labels=0.1).fit([[0.0], [1.0]], ["a", "b"])
    assert fitted.predict([[0.2], [0.8]]).tolist() == ["a", "b"]


def test_a_few_plain_mistakes_in_a_small_folder_are_mostly_listed():
    listed = []
    for seed in range(8):
        labels = np.arange(60) % 3
        centres = 4 * np.eye(3, 30)
        features = np.random.default_rng(seed).normal(size=(60, 30)) + centres[labels]
        features[:3] = centres
        labels[:3] = [1, 2, 0]
        listed.append(DiDiCMClassifier().fit(features, labels).suspects_)
    assert sum(len(suspects) > 0 and suspects[0] < 3 for suspects in listed) > 4
    assert max(map(len, listed)) <= 6
