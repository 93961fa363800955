"""How predictions that have not seen the labels agree with them, and so which are wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.didicm.diffusion.wrong_labels import (
    clean_given,
    joint_with_given,
    transition_of,
    wrong_share,
)
from discreta.didicm.probe.lbfgs import minimize

EVIDENCE = 2.0
"""The log-likelihood that wrong labels must gain over none, before any are assumed."""
_LEAST_NOISE = 0.03  # a smaller share does little harm, and the head's own errors can mimic it
_MOST_NOISE = 0.8  # a model that knows nothing fits as well as one whose labels are all noise
_MOST_CONFUSED = 0.45  # beyond a half, two classes would trade their names
_CAUTION = 0.8
_CHANCE, _SURE = 2.0, 6.0  # half a normal distribution has a (mean/deviation)² of 1.75


@dataclass(frozen=True)
class Agreement:
    """The clean labels follow softmax(scale · logits + bias), and `transition` changed them."""

    scale: float
    bias: Tensor
    transition: Tensor
    loss: float
    """The given labels' negative log-likelihood, summed."""
    clean: Tensor
    """P(clean label | image, given label), [N, K]."""
    cautious: Tensor
    """The same from weaker logits, so that a hard image keeps its given label more often."""


def fit_agreement(logits: Tensor, given: Tensor, shares: Tensor, transition: Tensor) -> Agreement:
    """Fit the scale and the bias, which starts from the classes' `shares`."""
    least = _least_scale(logits) if wrong_share(transition, shares) else 0
    return _fit(logits, given, shares, least, lambda _: transition.double(), [])


def estimate_noise(logits: Tensor, given: Tensor, shares: Tensor) -> Agreement:
    """Fit the transition too: the simplest of three kinds that the labels give evidence for.

    An unsure model errs on the images that it is unsure of, whereas wrong labels fall on the
    clear ones too. That tells the scale from the share of wrong labels.
    """
    classes, sizes = logits.shape[1], shares.double()
    least = _least_scale(logits)
    best = clean = _fit(logits, given, shares, least, lambda _: torch.eye(classes).to(sizes), [])
    partners = _partners(logits * clean.scale + clean.bias, given)

    def scattered(point: Tensor) -> Tensor:
        """Wrong labels fall on any class, evenly or in proportion to its size or in between."""
        wrong = point[0].sigmoid() * _MOST_NOISE * (1 - 1 / classes)
        return transition_of(wrong, sizes ** point[1].sigmoid())

    def confused(point: Tensor) -> Tensor:
        """Each class is also taken for one other, at a rate of its own."""
        rates = point[2:, None].sigmoid() * _MOST_CONFUSED
        return torch.lerp(torch.eye(classes).to(sizes), partners.double(), rates) @ scattered(point)

    lowest = clean.loss
    for cost, kind, start in (
        (EVIDENCE, scattered, [-2, -1]),
        (5 * EVIDENCE + 2 * classes, confused, [-2, -1] + [-1] * classes),
    ):
        if (
            cost < lowest
            and (tried := _fit(logits, given, shares, least, kind, start)).loss + cost < lowest
        ):
            best, lowest = tried, tried.loss + cost
    return best if wrong_share(best.transition, shares) >= _LEAST_NOISE else clean


def within_quota(clean: Tensor, given: Tensor, transition: Tensor) -> Tensor:
    """Return soft labels, with no more of a label's images mended than the transition sends it.

    Without this limit, a small class that looks like a large one is taken for wrong labels.
    """
    own = F.one_hot(given, clean.shape[1]).to(clean)
    quota = clean.sum(0) @ transition.clone().fill_diagonal_(0)
    others = clean * (1 - own)
    odds = others.sum(1).clamp_min(1e-30).log() - (clean * own).sum(1).clamp_min(1e-30).log()
    low, high = torch.zeros_like(quota), torch.full_like(quota, 64)
    for _ in range(16):  # each label's log odds of being wrong are lowered by what it takes
        middle = (low + high) / 2
        is_over = (odds - middle[given]).sigmoid() @ own > quota
        low, high = torch.where(is_over, middle, low), torch.where(is_over, high, middle)
    wrong = (odds - low[given]).sigmoid()[:, None]
    return torch.lerp(own, F.normalize(others, 1, eps=1e-30), wrong)


def _least_scale(logits: Tensor) -> float:
    """Return how sure the model has to be, by how far the images keep from its boundaries.

    Where the classes lie far apart, there are no unsure images to compare with, and a timid model
    would explain any wrong labels. Between two Gaussian classes, a calibrated margin has the mean
    2·(mean/deviation)². This is half of that, less what images without any classes would give.
    """
    first, second = logits.topk(2).values.unbind(1)
    margins = (first - second).double()
    mean, variance = float(margins.mean()), float(margins.var(correction=0))
    return min(_SURE, max(0, mean**2 / variance - _CHANCE)) / mean if variance else 0


def _partners(logits: Tensor, given: Tensor) -> Tensor:
    """Return for each class, one-hot, the other label that its clear images have most often."""
    classes = logits.shape[1]
    counts = (4 * logits).softmax(1).T @ F.one_hot(given, classes).to(logits)
    return F.one_hot(counts.fill_diagonal_(-1).argmax(1), classes)


def _fit(
    logits: Tensor,
    given: Tensor,
    shares: Tensor,
    least_scale: float,
    transition: Callable[[Tensor], Tensor],
    start: list[int],
) -> Agreement:
    count, classes = logits.shape
    spread = float(logits.std(1).mean()) / 2 or 1.0
    logits, prior = logits.double() / spread, shares.double().log()

    def unpack(point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, shift, noise = point.split([1, classes, len(start)])
        return least_scale * spread + scale.clamp(-8, 4).exp(), shift, transition(noise)

    def loss(point: Tensor) -> Tensor:
        scale, shift, moves = unpack(point)
        log_p = (logits * scale + prior + shift).log_softmax(1)
        fit = -joint_with_given(log_p.exp(), given, moves).sum(1).log().sum()
        # One imagined image of a random class keeps the scale finite where nothing is mistaken.
        return (fit - log_p.mean() + shift.square().sum() / 2) / count

    point = minimize(loss, logits.new_tensor([0] * (1 + classes) + start), 40, 1e-6)
    scale, shift, moves = unpack(point)
    clean, cautious = (
        clean_given((logits * scale * trust + prior + shift).softmax(1), given, moves).float()
        for trust in (1, _CAUTION)
    )
    bias, total = (prior + shift).float(), float(loss(point)) * count
    return Agreement(float(scale) / spread, bias, moves.float(), total, clean, cautious)
