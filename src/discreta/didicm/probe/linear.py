"""Linear heads: each class's prototype in closed form, and a logistic regression around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.logits import batch_rows

_WHITENING = 10  # directions with more than this many times the mean variance are evened out
_LEAST_VARIANCE = 0.01  # of the mean variance, for a feature that is nearly constant
_RIDGE = 0.2  # for each image of a class: where the regression can learn, prototypes whiten less
_LEAST_RIDGE = 10
_LEAST_WIDTH = 384
_CURVATURE = 0.05  # of the loss in a logit, roughly; it sets only how fast a fit converges

Tick = Callable[[], object]
"""Is called whenever some work is done, to show progress."""


@dataclass(frozen=True)
class Basis:
    """Principal components, partly whitened, so that the penalty spares the weaker ones."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def of(cls, features: Tensor, num_classes: int) -> Self:
        variance, mean = torch.var_mean(features, 0, correction=0)
        deviation = (variance + _LEAST_VARIANCE * variance.mean() + 1e-30).sqrt()
        _, spreads, axes = torch.linalg.svd((features - mean) / deviation, full_matrices=False)
        # The mean is over the directions that the images span. Over all D, a few images would be
        # whitened wholly, and so be all equally far apart.
        variances = spreads.square()
        scales = (variances + _WHITENING * variances.mean() + 1e-30).rsqrt()
        width = max(_LEAST_WIDTH, 2 * num_classes, len(features) // 4)
        length = ((spreads * scales)[:width].square().sum() / len(features)).sqrt()
        axes = (axes.T * scales)[:, :width] / deviation[:, None]
        return cls(mean, axes / length if length else torch.zeros_like(axes))

    def __call__(self, features: Tensor) -> Tensor:
        """Return rows whose mean squared length is 1, and after them a column for the bias."""
        return F.pad((features - self.mean) @ self.axes, (0, 1), value=1)

    def layer(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight [K, D] and bias [K] that do on features what `weights` do here."""
        weight = weights[:, :-1] @ self.axes.T
        return weight, weights[:, -1] - weight @ self.mean


def label_shares(labels: np.ndarray, num_classes: int) -> Tensor:
    return SoftLabels.hard(torch.from_numpy(labels).long(), num_classes).shares


def prototypes(rows: Tensor, labels: SoftLabels) -> Tensor:
    """Return weights [K, W] that point from the middle of the classes to each one's mean.

    They have one length in the whitened space, so a class of one image, whose mean is far out,
    stands level with a large one. A class without images gets logits of 0, and the others' have a
    variance of 1.
    """
    sums = labels.sums(rows)
    is_present = sums[:, -1:] > 0
    means = sums[:, :-1] / sums[:, -1:].clamp_min(1e-9)
    middle = means.sum(0) / is_present.sum().clamp_min(1)
    offsets = (means - middle) * is_present
    known = rows[labels.weights.any(1), :-1]
    known = known - known.mean(0)
    scatter = known.T @ known
    ridge = _LEAST_RIDGE + _RIDGE * len(known) / is_present.sum().clamp_min(1)
    root = torch.linalg.cholesky(scatter + ridge * torch.eye(len(scatter)))
    weight = torch.cholesky_solve(offsets.T, root).T
    weight = weight / (weight * offsets).sum(1, keepdim=True).clamp_min(1e-12).sqrt()
    variance = (weight @ scatter * weight).sum() / (len(known) * is_present.sum()).clamp_min(1)
    return torch.cat([weight, -weight @ middle[:, None]], 1) / variance.clamp_min(1e-12).sqrt()


def fit_linear(
    rows: Tensor,
    labels: Sequence[SoftLabels],
    centre: Tensor,
    penalty: float,
    reweight: bool,
    start: Tensor,
    steps: int,
    tick: Tick,
) -> Tensor:
    """Return weights [F, K, W], a layer for each of `labels`, for equally likely classes.

    The L2 penalty draws them to `centre`. With `reweight`, every class weighs the same. Without
    it, the logarithm of each class's share is added to its logit while it is fitted, which is
    logit adjustment (Menon et al., 2021).
    """
    shares = torch.stack([own.shares for own in labels])
    offset = torch.zeros_like(shares) if reweight else shares.log()
    by_class = 1 / shares if reweight else torch.ones_like(shares)
    by_image = torch.stack(
        [
            (own.weights * each[own.classes]).sum(1)
            for own, each in zip(labels, by_class, strict=True)
        ]
    )
    total = by_image.sum(1, keepdim=True).clamp_min(1e-9)
    by_image = by_image / total
    sums = torch.stack([own.sums(rows) for own in labels]) * (by_class / total)[..., None]
    scales = (_CURVATURE * rows.square().mean(0) + penalty).rsqrt()

    def loss(scaled: Tensor) -> Tensor:
        """The gradient is summed by hand, since autograd would keep every batch's logits."""
        change = scaled.detach() * scales
        weights = centre + change
        gradient = penalty * change - sums
        value = (penalty / 2 * change.square() - sums * weights).sum(dtype=torch.float64)
        for batch in batch_rows(len(rows), shares.numel()):
            logits = weights @ rows[batch].T + offset[..., None]
            top = logits.amax(1, keepdim=True)
            odds = logits.sub_(top).clamp_min_(-50).exp_()  # lower would be slow, as denormal
            norm, counted = odds.sum(1, keepdim=True), by_image[:, None, batch]
            value += (counted * (top + norm.log())).sum(dtype=torch.float64)
            gradient += odds.mul_(counted / norm) @ rows[batch]
            tick()
        scaled.grad = gradient * scales
        return value

    return centre + minimize(loss, (start - centre) / scales, steps, 1e-5 * len(labels)) * scales


def minimize(loss: Callable[[Tensor], Tensor], start: Tensor, steps: int, change: float) -> Tensor:
    """Run L-BFGS for `steps`, or until one gains less than `change`. `loss` sets the gradient."""
    point = start.clone(memory_format=torch.contiguous_format).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [point],
        max_iter=steps,
        max_eval=2 * steps + 5,
        tolerance_change=change,
        history_size=8,
        line_search_fn="strong_wolfe",
    )
    optimizer.step(lambda: loss(point))
    return point.detach()
