from itertools import permutations

import numpy as np
import pytest
from scipy import linalg, stats
from sklearn.metrics.pairwise import polynomial_kernel

from discreta.aquarius.evaluation import metrics


def test_clip_ratio_by_hand_and_its_interval_narrows():
    def measured(count):
        noise = 0.02 * np.random.default_rng(0).normal(size=(2, count, count))
        return metrics.clip_ratio(
            0.2 + 0.04 * np.eye(count) + noise[0], 0.2 + 0.1 * np.eye(count) + noise[1]
        )

    few, many = measured(10), measured(1000)
    assert many["clip_ratio_low"] < 0.4 < many["clip_ratio_high"] < many["clip_ratio_low"] + 0.04
    assert few["clip_ratio_high"] - few["clip_ratio_low"] > 0.15


def test_saturation_is_scipy_s_regression_on_the_last_eight():
    steps, values = np.arange(12) * 5000, np.random.default_rng(0).random(12)
    line, found = stats.linregress(steps[-8:], values[-8:]), metrics.saturation(steps, values)
    assert found["saturation_slope"] == pytest.approx(line.slope * 10_000)
    assert found["saturation_t"] == pytest.approx(line.slope / line.stderr)


def test_the_frechet_distance_is_the_textbook_one():
    generator = np.random.default_rng(0)
    first, second = generator.normal(size=(2, 99, 4)) @ generator.normal(size=(2, 4, 4))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        a + b - 2 * linalg.sqrtm(a @ b)
    )
    assert metrics.frechet_distance(first, second) == pytest.approx(expected.real)


def test_the_kernel_distance_and_its_jackknife_are_their_definitions(monkeypatch):
    monkeypatch.setattr(metrics, "_ROWS_AT_ONCE", 3)
    x, y = np.random.default_rng(0).normal(size=(2, 7, 5)) + np.array([0, 0.5])[:, None, None]
    xx, yy, xy = polynomial_kernel(x), polynomial_kernel(y), polynomial_kernel(x, y)

    def over(rows):
        return np.mean([xx[i, j] + yy[i, j] - 2 * xy[i, j] for i, j in permutations(rows, 2)])

    pseudo = [7 * over(range(7)) - 6 * over({*range(7)} - {i}) for i in range(7)]
    expected = over(range(7)), *stats.ttest_1samp(pseudo, 0).confidence_interval()
    assert list(metrics.kernel_distance(x, y).values()) == pytest.approx(expected)


@pytest.mark.parametrize("shift", [0, 0.5])
def test_the_kernel_distance_is_unbiased_on_pairs_and_its_interval_covers(shift):
    """For N(shift, 1) against N(0, 1), the kernel weighs their first three moments by 3, 3, 1."""
    truth = 3 * shift**2 + 3 * shift**4 + (shift**3 + 3 * shift) ** 2
    generator, found = np.random.default_rng(0), []
    for _ in range(300):
        caption, ours, theirs = generator.normal(size=(3, 200, 1))
        pair = 0.6 * caption + 0.8 * ours + shift, 0.6 * caption + 0.8 * theirs
        found.append(list(metrics.kernel_distance(*pair).values()))
    value, low, high = np.array(found).T
    assert abs(value.mean() - truth) < 3 * stats.sem(value)
    assert np.mean((low < truth) & (truth < high)) > 0.9
    assert np.mean(high - low) < 8 * value.std()
