"""A penalised linear layer, fitted to soft labels by L-BFGS."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from discreta.didicm.probe.lbfgs import minimize

_WHITENING = 10  # directions with more than this many times the mean variance are evened out
_LEAST_WIDTH = 384
_CURVATURE = 0.05  # of the loss in a logit, roughly; it sets only how fast a fit converges


@dataclass(frozen=True)
class Basis:
    """Principal components, partly whitened, so that the penalty spares the weaker ones."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def of(cls, features: Tensor, num_classes: int) -> Self:
        mean = features.mean(0)
        _, spreads, axes = torch.linalg.svd(features - mean, full_matrices=False)
        variances = spreads.square()
        scales = (variances + _WHITENING * variances.sum() / features.shape[1] + 1e-30).rsqrt()
        width = max(_LEAST_WIDTH, 2 * num_classes, len(features) // 4)
        length = ((spreads * scales)[:width].square().sum() / len(features)).sqrt()
        return cls(mean, (axes.T * scales)[:, :width] / length if length else axes.T * 0)

    def __call__(self, features: Tensor) -> Tensor:
        """Return rows whose mean squared length is 1, and after them a column for the bias."""
        rows = (features - self.mean) @ self.axes
        return torch.cat([rows, rows.new_ones(len(rows), 1)], 1)

    def layer(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight [K, D] and bias [K] that do on features what `weights` do here."""
        weight = weights[:, :-1] @ self.axes.T
        return weight, weights[:, -1] - weight @ self.mean


def class_shares(targets: Tensor) -> Tensor:
    counts = targets.sum(-2) + 0.5
    return counts / counts.sum(-1, keepdim=True)


def label_shares(labels: np.ndarray, num_classes: int) -> Tensor:
    return class_shares(torch.from_numpy(np.bincount(labels, minlength=num_classes))[None].float())


def fit_linear(
    rows: Tensor, targets: Tensor, penalty: float, reweight: bool, start: Tensor, steps: int
) -> Tensor:
    """Return weights [..., K, W] whose logits hold for equally likely classes.

    Each matrix of `targets` [..., N, K] gets a layer of its own, and a row of zeros is left out.
    With `reweight`, every class weighs the same. Without it, the logarithm of each class's share
    is added to its logit while it is fitted, which is logit adjustment (Menon et al., 2021).
    """
    shares, counted = class_shares(targets)[..., None], targets.mT.contiguous()
    weighted, offset = (counted / shares, 0) if reweight else (counted, shares.log())
    weighted = weighted / weighted.sum((-2, -1), keepdim=True).clamp_min(1e-9)
    scales = (_CURVATURE * rows.square().mean(0) + penalty).rsqrt()

    def loss(scaled: Tensor) -> Tensor:
        weights = scaled * scales
        log_p = (weights @ rows.T + offset).log_softmax(-2)
        return penalty / 2 * weights[..., :-1].square().sum() - (weighted * log_p).sum()

    return minimize(loss, start / scales, steps, 1e-5 * targets[..., 0, 0].numel()) * scales
