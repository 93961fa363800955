"""The statistics of generated images, and of a run's progress."""

from collections.abc import Sequence

import numpy as np

SATURATION_WINDOW = 8
FEWEST_PAIRS = 3
_ROWS_AT_ONCE = 256
_RESAMPLES = 1000


def clip_ratio(generated: np.ndarray, real: np.ndarray) -> dict[str, float]:
    """Return (gen - off) / (real - off), with a 95% bootstrap interval over the captions.

    The arguments are similarities [image, caption]. gen and real are the means of their
    diagonals, and off is the mean for real images with the other images' captions.
    """
    count = len(real)
    mismatched = (real.sum(1) - real.diagonal()) / (count - 1)
    gain = generated.diagonal() - mismatched
    possible = real.diagonal() - mismatched
    picks = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))

    def ratio(rows: np.ndarray) -> np.ndarray:
        gap = possible[rows].mean(-1)  # can vanish for a few captions, and JSON has no infinity
        return gain[rows].mean(-1) / np.where(gap == 0, 1e-9, gap)

    low, high = np.quantile(ratio(picks), [0.025, 0.975])
    return {
        "clip_ratio": float(ratio(np.arange(count))),
        "clip_ratio_low": float(low),
        "clip_ratio_high": float(high),
    }


def saturation(steps: Sequence[int], values: Sequence[float]) -> dict[str, float]:
    """Return the slope for 10,000 steps over the last 8 evaluations, and its t statistic."""
    x, y = (np.array(v[-SATURATION_WINDOW:], dtype=float) for v in (steps, values))
    if len(x) < 3:
        return {}
    x = (x - x.mean()) / 10_000
    y = y - y.mean()
    slope = x @ y / (x @ x)
    error = np.sqrt(np.square(y - slope * x).sum() / (len(x) - 2) / (x @ x))
    return {"saturation_slope": float(slope), "saturation_t": float(slope / max(error, 1e-12))}


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Fréchet distance, as in FID, between Gaussians fitted to two sets of features."""
    a, b = (np.cov(features, rowvar=False) for features in (first, second))
    root_trace = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum()
    shift = np.square(first.mean(0) - second.mean(0)).sum()
    return float(shift + a.trace() + b.trace() - 2 * root_trace)


def kernel_distance(generated: np.ndarray, real: np.ndarray) -> dict[str, float]:
    """Return KID's statistic (Bińkowski et al., 2018) and a 95% jackknife interval, of [N, D].

    It is the squared maximum mean discrepancy under the kernel (x·y / D + 1)³. Row i of both sets
    may come from one caption, so a row is never compared with its partner: that would be a bias.
    """
    from scipy.special import stdtrit  # `sample` does without scipy

    count, width = real.shape

    def kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x @ y.T / width + 1) ** 3

    def row_sums(start: int) -> np.ndarray:
        x = generated[start : start + _ROWS_AT_ONCE]
        y = real[start : start + _ROWS_AT_ONCE]
        terms = kernel(x, generated) + kernel(y, real) - kernel(x, real) - kernel(y, generated)
        return terms.sum(1) - terms.diagonal(start)

    rows = np.concatenate([row_sums(start) for start in range(0, count, _ROWS_AT_ONCE)])
    distance = rows.sum() / (count * (count - 1))
    without_each = (rows.sum() - 2 * rows) / ((count - 1) * (count - 2))
    margin = stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * without_each.var())
    return {
        "kernel_distance": float(distance),
        "kernel_distance_low": float(distance - margin),
        "kernel_distance_high": float(distance + margin),
    }
