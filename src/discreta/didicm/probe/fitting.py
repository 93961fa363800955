"""The whole fit: choose the penalty, estimate the wrong labels, and correct them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from discreta.didicm.diffusion.wrong_labels import Mistakes
from discreta.didicm.probe.agreement import EVIDENCE, Agreement, Sample
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.linear import Basis, Tick, fit_linear, prototypes
from discreta.didicm.probe.logits import FoldLogits
from discreta.didicm.probe.review import LEAST_IMAGES, Review

FOLDS = 5
STEPS = 30
MOST_REGRESSED = 2000
"""With more classes, the head is the prototypes alone: a regression would outlast the encoding."""
_PENALTIES = [1e-1 / 3**n for n in range(10)]  # each is divided by the number of classes
_LEAST_GAIN = 0.2  # in the log-likelihood of all the labels
_LEAST_CORRECTED = 0.03  # a smaller share of wrong labels does little harm
_ROUNDS = 3


@dataclass(frozen=True)
class Probe:
    weight: Tensor
    bias: Tensor
    """With `weight`, calibrated logits for classes that have these `shares`."""
    shares: Tensor
    out_of_fold: FoldLogits
    """Each image's logits, likewise, from a head that knew nothing of its label."""
    judged: Tensor
    """The images whose out-of-fold logits say how good the head is, as a mask."""
    doubted: Tensor
    """Those whose class is known well enough to doubt their label, unless a user decided it."""
    sizes: Tensor
    """Of the classes, in images that are no copies of one another."""
    mistakes: Mistakes
    """Those that the fit allowed for."""
    corrected: SoftLabels | None
    """Labels for a whole network to learn, if the given ones have `mistakes`."""
    review: Review
    penalty: float | None
    """None if the head is the prototypes."""


def fit_probe(
    features: Tensor,
    given: Tensor,
    num_classes: int,
    generator: np.random.Generator,
    wrong: float | None = None,
    steps: int = STEPS,
    groups: np.ndarray | None = None,
    tick: Tick = lambda: None,
    earlier: Tensor | None = None,
) -> Probe:
    """Fit a head to `features` [N, D] and `given` labels.

    The share `wrong` is estimated if it is None. Images with equal `groups` are copies.
    Where a user has decided a label, `earlier` has the one before that, and elsewhere -1.
    """
    earlier = torch.full_like(given, -1) if earlier is None else earlier
    basis = Basis.of(features, num_classes)
    groups = np.arange(len(given)) if groups is None else groups
    fold = assign_folds(given, groups, generator)
    originals = first_copies(given, groups)
    folds = _Folds(basis(features), given, earlier, num_classes, fold, originals, steps, tick)
    weights, mistakes, last = _corrected(folds, wrong)
    found = last.agreement
    weight, bias = basis.layer(weights * found.scale)
    logits = folds.logits(last.heads)
    calibrated = replace(logits, weight=logits.weight * found.scale, bias=logits.bias + found.bias)
    sample = folds.sample(last.heads, last.shares, folds.learnable)
    estimate = sample.estimate(wrong or None)
    if not estimate.mistakes:  # in few images, evidence that the first round found can be lost
        estimate = found if found.mistakes else sample.assuming_usual_slips() or found
    allowed = Review.of(found, logits, given, folds.doubted)
    return Probe(
        weight,
        bias + found.bias,
        allowed.labels.shares,
        calibrated,
        folds.judged & originals,
        folds.doubted,
        folds.sizes,
        mistakes,
        allowed.within_quota() if mistakes else None,
        Review.of(estimate, logits, given, folds.doubted),
        last.penalty if last.penalty < math.inf else None,
    )


def first_copies(given: Tensor, groups: np.ndarray) -> Tensor:
    """Return a mask of the images that are no copy of an earlier one with the same label."""
    _, first = np.unique(np.stack([groups, given.numpy()]), axis=1, return_index=True)
    return torch.from_numpy(np.isin(np.arange(len(given)), first))


def assign_folds(given: Tensor, groups: np.ndarray, generator: np.random.Generator) -> Tensor:
    """Return each image's fold. Copies share one, and every class is spread over them evenly."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = generator.permutation(len(first))
    by_class = shuffled[np.argsort(given.numpy()[first][shuffled], kind="stable")]
    return torch.from_numpy(np.argsort(by_class)[group] % FOLDS)


@dataclass(frozen=True)
class _Round:
    penalty: float
    heads: Tensor
    """The weights of each fold."""
    shares: Tensor
    agreement: Agreement


def _corrected(folds: "_Folds", wrong: float | None) -> tuple[Tensor, Mistakes, _Round]:
    """Return the head's weights, the mistakes to allow for, and the head's round on the folds."""
    as_given = [folds.labels.without(held) for held in folds.held]
    mistakes = Mistakes.uniform(0.0, folds.num_classes)
    if wrong != 0 and folds.doubted.any():
        judge = Sample.likeliest if wrong is None else partial(Sample.estimate, share=wrong)
        # Wrong labels swamp a rare class, whose own images survive only if they weigh more.
        first = folds.best(as_given, judge, folds.learnable, reweight=True)
        if wrong or first.agreement.share >= _LEAST_CORRECTED:
            mistakes = first.agreement.mistakes
    judge = partial(Sample.fit, mistakes=mistakes)
    plain = folds.best(as_given, judge, folds.judged, reweight=False)
    if not mistakes:
        return folds.whole(folds.labels, plain), mistakes, plain
    # A label shapes its neighbours' soft labels, so each fold's are corrected without it.
    apart = [folds.without(held).corrected(first.penalty, mistakes) for held in folds.held]
    tried = folds.best(apart, judge, folds.judged, reweight=False)
    gain = plain.agreement.loss - tried.agreement.loss
    if gain < -EVIDENCE:
        return folds.whole(folds.labels, plain), mistakes, plain
    weights = folds.whole(folds.corrected(first.penalty, mistakes), tried)
    if gain > EVIDENCE and not mistakes.confusion.any():
        return weights, mistakes, tried
    # The labels cannot tell the two apart. Under confusions they never can: a head that gives a
    # small class up to its neighbour explains that class's labels as confusions.
    share = plain.agreement.scale / (plain.agreement.scale + tried.agreement.scale)
    heads = tried.heads.lerp(plain.heads, share)
    agreement = judge(folds.sample(heads, tried.shares, folds.judged))
    weights = weights.lerp(folds.whole(folds.labels, plain), share)
    return weights, mistakes, replace(tried, heads=heads, agreement=agreement)


Judge = Callable[[Sample], Agreement]


@dataclass(frozen=True)
class _Folds:
    rows: Tensor
    given: Tensor
    earlier: Tensor
    num_classes: int
    fold: Tensor
    originals: Tensor
    """A mask of one image among copies: more would add no evidence."""
    steps: int
    tick: Tick
    absent: Tensor | None = None
    """A mask of the images that no head may learn from."""

    @cached_property
    def labels(self) -> SoftLabels:
        return SoftLabels.hard(self.given, self.num_classes).without(~self.present)

    @cached_property
    def present(self) -> Tensor:
        return torch.ones_like(self.originals) if self.absent is None else ~self.absent

    @cached_property
    def held(self) -> Tensor:
        """Whether each fold holds each image, [F, N]."""
        return self.fold == self.fold[self.present].unique()[:, None]

    @cached_property
    def sizes(self) -> Tensor:
        return self.given[self.originals].bincount(minlength=self.num_classes)

    @cached_property
    def judged(self) -> Tensor:
        """The images whose class is known to the head of their fold."""
        return self.present & (self.sizes[self.given] > 1)

    @cached_property
    def learnable(self) -> Tensor:
        """The images whose class is known well enough to tell a wrong label."""
        return self.present & (self.sizes[self.given] >= LEAST_IMAGES)

    @cached_property
    def doubted(self) -> Tensor:
        return self.learnable & (self.earlier < 0)

    @cached_property
    def strength(self) -> float:
        """The scale that calibrates the prototypes, and so that of the regression's centre."""
        heads = torch.stack([prototypes(self.rows, self.labels.without(h)) for h in self.held])
        return self.sample(heads, self.labels.shares, self.judged).fit().scale

    def without(self, held: Tensor) -> Self:
        return replace(self, absent=held)

    def logits(self, heads: Tensor) -> FoldLogits:
        fold = self.held.byte().argmax(0)
        return FoldLogits(self.rows, fold, heads, heads.new_zeros(heads.shape[:2]))

    def sample(self, heads: Tensor, shares: Tensor, among: Tensor) -> Sample:
        self.tick()
        return Sample.of(
            self.logits(heads), self.given, shares, among & self.originals, self.earlier
        )

    def fit(
        self, labels: Sequence[SoftLabels], penalty: float, reweight: bool, start: Tensor | None
    ) -> Tensor:
        """Return a head for each of `labels`."""
        centre = torch.stack([prototypes(self.rows, own) for own in labels])
        if penalty == math.inf:
            return centre
        centre *= self.strength
        start = centre if start is None else start
        return fit_linear(
            self.rows, labels, centre, penalty, reweight, start, self.steps, self.tick
        )

    def whole(self, labels: SoftLabels, like: _Round) -> Tensor:
        """Return the head of all the images, fitted as those of a round were."""
        return self.fit([labels], like.penalty, False, like.heads.mean(0, keepdim=True))[0]

    def best(
        self, labels: Sequence[SoftLabels], judge: Judge, among: Tensor, reweight: bool
    ) -> _Round:
        """Lower the penalty for as long as that makes the given labels likelier."""
        best = self._round(labels, math.inf, reweight, judge, among, None)
        if self.num_classes > MOST_REGRESSED or not among.any():
            return best
        for penalty in _PENALTIES:
            tried = self._round(labels, penalty / self.num_classes, reweight, judge, among, best)
            if tried.agreement.loss > best.agreement.loss - _LEAST_GAIN:
                break
            best = tried
        return best

    def corrected(self, penalty: float, mistakes: Mistakes) -> SoftLabels:
        """Return soft labels.

        In each round, the other folds' head says what an image shows, and the exact step joins
        that with its given label. The next round learns from the result.
        """
        judge = partial(Sample.fit, mistakes=mistakes)
        labels = self.labels
        last = None
        for _ in range(_ROUNDS):
            apart = [labels.without(held) for held in self.held]
            last = self._round(apart, penalty, True, judge, self.learnable, last)
            review = Review.of(last.agreement, self.logits(last.heads), self.given, self.doubted)
            quota = review.arrivals * self.present.float().mean()
            labels = replace(review, arrivals=quota).within_quota().without(~self.present)
        return labels

    def _round(
        self,
        labels: Sequence[SoftLabels],
        penalty: float,
        reweight: bool,
        judge: Judge,
        among: Tensor,
        last: _Round | None,
    ) -> _Round:
        """Fit a head for each fold on its own `labels`, and judge them by the images `among`."""
        start = last.heads if last and last.penalty < math.inf else None
        heads = self.fit(labels, penalty, reweight, start)
        shares = torch.stack([own.shares for own in labels]).mean(0)
        return _Round(penalty, heads, shares, judge(self.sample(heads, shares, among)))
