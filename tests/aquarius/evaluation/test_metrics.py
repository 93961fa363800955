import numpy as np
import pytest
from scipy import linalg, stats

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
