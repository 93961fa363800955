import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.prediction.calibration import Calibration, fit_temperature


def overconfident(count, temperature=1.0, seed=0):
    generator = np.random.default_rng(seed)
    logits = 1.5 * generator.normal(size=(count, 8))
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    return softmax(logits * temperature, 1), labels


def test_metrics_match_scikit_learn():
    probs, labels = overconfident(500)
    outcomes = Outcomes.of(probs, labels)
    found = outcomes.summary()
    assert found["top1"] == pytest.approx(metrics.accuracy_score(labels, probs.argmax(1)))
    assert found["top5"] == pytest.approx(metrics.top_k_accuracy_score(labels, probs, k=5))
    assert found["nll"] == pytest.approx(metrics.log_loss(labels, probs))
    assert found["brier"] == pytest.approx(8 * metrics.mean_squared_error(np.eye(8)[labels], probs))
    for key, score in (("recall", metrics.recall_score), ("precision", metrics.precision_score)):
        ours = [entry[key] for entry in outcomes.per_class(list("abcdefgh"))]
        assert ours == pytest.approx(score(labels, probs.argmax(1), average=None))


def test_ece_zeros_and_two_classes_by_hand():
    probs = np.array([[0.9, 0.1], [0.9, 0.1], [0.35, 0.65], [1, 0]])
    outcomes = Outcomes.of(probs, np.array([0, 1, 1, 1]))
    found = outcomes.summary()
    assert found["ece"] == pytest.approx((2 * 0.4 + 0.35 + 1) / 4)
    assert found["nll"] == pytest.approx(-np.log([0.9, 0.1, 0.65, 1e-6]).mean())
    assert found["top5"] == 1
    assert outcomes.accuracy_by_coverage()[1] == pytest.approx([0, 1 / 2, 1 / 3, 2 / 4])


def test_a_class_at_zero_does_not_tie_its_way_into_the_top_five():
    assert Outcomes.of(np.eye(10)[:1], np.array([9])).summary()["top5"] == 0


def test_temperature_scaling_finds_the_true_temperature():
    fitted = fit_temperature(*overconfident(5000, 1.7), weights=None)
    assert fitted == pytest.approx(1.7, rel=0.05)


@pytest.mark.parametrize(
    ("size", "coverage", "expected"), [(19, 0.9, 0.9), (14, 0.8, 0.8), (5, 0.9, 1)]
)
def test_sets_have_their_finite_sample_coverage(size, coverage, expected):
    hits = []
    for seed in range(600):
        probs, labels = overconfident(size + 10, 2, seed)
        true = probs[np.arange(size), labels[:size]]
        sets = Calibration.of(1, true, labels[:size], probs.shape[1]).sets(probs[size:], coverage)
        hits += [label in members for label, members in zip(labels[size:], sets, strict=True)]
    assert np.mean(hits) == pytest.approx(expected, abs=0.02)


def test_balanced_top1_is_scikit_learn_s():
    generator = np.random.default_rng(0)
    probs, labels = (
        generator.dirichlet([1] * 4, 200),
        generator.choice(4, 200, p=[0.7, 0.2, 0.05, 0.05]),
    )
    expected = metrics.balanced_accuracy_score(labels, probs.argmax(1))
    assert Outcomes.of(probs, labels).summary()["balanced_top1"] == pytest.approx(expected)
