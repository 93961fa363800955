"""The whole fit: choose the penalty, estimate the wrong labels, and mend them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.didicm.diffusion.wrong_labels import transition_of, wrong_share
from discreta.didicm.probe.agreement import Agreement, estimate_noise, fit_agreement, within_quota
from discreta.didicm.probe.linear import Basis, class_shares, fit_linear

FOLDS = 5
STEPS = 30
_PENALTIES = [1e-2 / 3**n for n in range(10)]
_LEAST_GAIN = 0.2  # in the log-likelihood of all the labels
_ROUNDS = 3

Judge = Callable[[Tensor, Tensor, Tensor], Agreement]


@dataclass(frozen=True)
class Probe:
    weight: Tensor
    bias: Tensor
    """With `weight`, calibrated logits for classes that are as common as in the data."""
    out_of_fold: Tensor
    """Each image's logits [N, K], likewise, from a head that knew nothing of its label."""
    agreement: Agreement
    """Of those logits with the given labels."""
    penalty: float

    @property
    def shares(self) -> Tensor:
        return class_shares(self.agreement.clean)

    @property
    def wrong(self) -> float:
        """The share of the labels that is wrong."""
        return wrong_share(self.agreement.transition, self.shares)


def fit_probe(
    features: Tensor,
    given: Tensor,
    num_classes: int,
    generator: np.random.Generator,
    wrong: float | None = None,
    steps: int = STEPS,
) -> Probe:
    """Fit a head to `features` [N, D] and `given` labels. `wrong` is estimated if it is None."""
    basis = Basis.of(features, num_classes)
    labels = F.one_hot(given, num_classes).float()
    folds = _Folds(basis(features), labels, _assign(given, generator), steps)
    transition = transition_of(wrong or 0, labels.new_ones(num_classes))
    targets = apart = labels
    if wrong != 0:
        judge = estimate_noise if wrong is None else partial(fit_agreement, transition=transition)
        # Wrong labels swamp a rare class, whose own images survive only if they weigh more.
        first = folds.best(apart, judge, reweight=True)
        transition = first.agreement.transition
        if transition.diagonal().min() < 1:
            # A label shapes its neighbours' soft labels, so each fold's are mended without it.
            targets = folds.mended(first.penalty, transition)
            apart = labels.new_zeros(len(folds.held), *labels.shape)
            for own, held in zip(apart, folds.held, strict=True):
                own[~held] = folds.without(held).mended(first.penalty, transition)
    last = folds.best(apart, partial(fit_agreement, transition=transition), reweight=False)
    found = last.agreement
    weights = fit_linear(folds.rows, targets, last.penalty, False, last.heads.mean(0), steps)
    weight, bias = basis.layer(weights * found.scale)
    out_of_fold = last.logits * found.scale + found.bias
    return Probe(weight, bias + found.bias, out_of_fold, found, last.penalty)


def _assign(given: Tensor, generator: np.random.Generator) -> Tensor:
    """Return each image's fold. Every class is spread over them evenly."""
    shuffled = generator.permutation(len(given))
    by_class = shuffled[np.argsort(given.cpu().numpy()[shuffled], kind="stable")]
    return torch.from_numpy(np.argsort(by_class) % FOLDS).to(given.device)


@dataclass(frozen=True)
class _Round:
    penalty: float
    heads: Tensor
    """The weights of each fold."""
    logits: Tensor
    agreement: Agreement


@dataclass(frozen=True)
class _Folds:
    rows: Tensor
    labels: Tensor
    """One-hot, as given."""
    fold: Tensor
    steps: int

    @property
    def held(self) -> Tensor:
        """Whether each fold holds each image, [F, N]."""
        return self.fold == self.fold.unique()[:, None]

    def without(self, held: Tensor) -> Self:
        return replace(
            self, rows=self.rows[~held], labels=self.labels[~held], fold=self.fold[~held]
        )

    def best(self, targets: Tensor, judge: Judge, reweight: bool) -> _Round:
        """Lower the penalty for as long as that makes the given labels likelier."""
        best = self._round(targets, _PENALTIES[0], reweight, judge, None)
        for penalty in _PENALTIES[1:]:
            tried = self._round(targets, penalty, reweight, judge, best)
            if tried.agreement.loss > best.agreement.loss - _LEAST_GAIN:
                break
            best = tried
        return best

    def mended(self, penalty: float, transition: Tensor) -> Tensor:
        """Return soft labels.

        In each round, the other folds' head says what an image shows, and the exact step joins
        that with its given label. The next round learns from the result.
        """
        judge, targets, last = partial(fit_agreement, transition=transition), self.labels, None
        for _ in range(_ROUNDS):
            last = self._round(targets, penalty, True, judge, last)
            targets = within_quota(last.agreement.clean, self.labels.argmax(1), transition)
        return targets

    def _round(
        self, targets: Tensor, penalty: float, reweight: bool, judge: Judge, start: _Round | None
    ) -> _Round:
        """Fit a head for each fold, on the others' `targets`, which are [N, K] or [F, N, K]."""
        held = self.held[..., None]
        known = targets * ~held
        zeros = self.rows.new_zeros(len(held), self.labels.shape[1], self.rows.shape[1])
        begin = start.heads if start else zeros
        heads = fit_linear(self.rows, known, penalty, reweight, begin, self.steps)
        logits = ((heads @ self.rows.T).mT * held).sum(0).contiguous()
        agreement = judge(logits, self.labels.argmax(1), class_shares(known).mean(0))
        return _Round(penalty, heads, logits, agreement)
