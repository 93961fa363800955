"""The migration of a run that was begun before runs stored their corrected labels.

Such a run worked them out at every start, with a dense K x K transition. This repeats that fit
once, so that the run goes on with the labels it had. Nothing else may use it, or change it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.didicm.probe.fitting import assign_folds
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.linear import minimize


@dataclass(frozen=True)
class _Found:
    logits: Tensor
    """Calibrated."""
    transition: Tensor
    loss: float
    clean: Tensor


_Judge = Callable[[Tensor, Tensor, Tensor], _Found]


def earlier_labels(
    features: Tensor,
    given: Tensor,
    num_classes: int,
    generator: np.random.Generator,
    wrong: float | None,
) -> tuple[Tensor, SoftLabels | None]:
    """Return the classes' shares, and the corrected labels unless they are the given ones."""
    labels = F.one_hot(given, num_classes).float()
    if wrong == 0:
        return _shares(labels), None
    fold = assign_folds(given, np.arange(len(given)), generator)
    rows = _rows(features, num_classes)
    judge: _Judge = _estimate
    if wrong:
        judge = partial(_known, _transition(wrong, torch.ones(num_classes)))
    penalty, first = _best(partial(_round, rows, given, fold, labels, True, judge))
    if first.transition.diagonal().min() == 1:
        return _shares(labels), None
    judge = partial(_known, first.transition)
    apart = labels.new_zeros(len(fold.unique()), *labels.shape)
    for own, kept in zip(apart, fold != fold.unique()[:, None], strict=True):
        targets, heads = labels[kept], None
        for _ in range(3):
            part = rows[kept], given[kept], fold[kept]
            heads, found = _round(*part, targets, True, judge, penalty, heads)
            targets = _within_quota(found, labels[kept])
        own[kept] = targets
    clean = _best(partial(_round, rows, given, fold, apart, False, judge))[1].clean
    classes = torch.arange(num_classes).repeat(len(given), 1)
    return _shares(clean), SoftLabels(classes, clean, num_classes)


def _rows(features: Tensor, num_classes: int) -> Tensor:
    left, spreads, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    floor = 10 * spreads.square().sum() / features.shape[1] + 1e-30
    width = max(384, 2 * num_classes, len(features) // 4)
    rows = (left * spreads * (spreads.square() + floor).rsqrt())[:, :width]
    return F.pad(rows / rows.square().sum(1).mean().sqrt().clamp_min(1e-30), (0, 1), value=1)


def _shares(targets: Tensor) -> Tensor:
    return F.normalize(targets.sum(-2) + 0.5, 1, dim=-1)


def _transition(wrong: Tensor | float, attraction: Tensor) -> Tensor:
    stay = torch.eye(len(attraction)).to(attraction)
    return (1 - wrong) * stay + wrong * F.normalize(attraction * (1 - stay), 1)


def _descend(loss: Callable[[Tensor], Tensor], start: Tensor, steps: int, change: float) -> Tensor:
    def with_gradient(point: Tensor) -> Tensor:
        (point.grad,) = torch.autograd.grad(value := loss(point), point)
        return value.detach()

    return minimize(with_gradient, start, steps, change)


def _best(fit: Callable[[float, Tensor | None], tuple[Tensor, _Found]]) -> tuple[float, _Found]:
    penalty = 1e-2
    heads, best = fit(penalty, None)
    for _ in range(9):
        heads, tried = fit(penalty / 3, heads)
        if tried.loss > best.loss - 0.2:
            break
        penalty, best = penalty / 3, tried
    return penalty, best


def _round(
    rows: Tensor,
    given: Tensor,
    fold: Tensor,
    targets: Tensor,
    reweight: bool,
    judge: _Judge,
    penalty: float,
    start: Tensor | None,
) -> tuple[Tensor, _Found]:
    held = (fold == fold.unique()[:, None])[:, None]
    known = targets.mT * ~held
    shares = _shares(known.mT)[..., None]
    weighted, offset = (known / shares, 0) if reweight else (known, shares.log())
    weighted = weighted / weighted.sum((1, 2), keepdim=True).clamp_min(1e-9)
    scales = (0.05 * rows.square().mean(0) + penalty).rsqrt()

    def loss(scaled: Tensor) -> Tensor:
        log_p = (scaled * scales @ rows.T + offset).log_softmax(1)
        return penalty / 2 * (scaled * scales)[..., :-1].square().sum() - (weighted * log_p).sum()

    begin = torch.zeros(*known.shape[:2], rows.shape[1]) if start is None else start / scales
    heads = _descend(loss, begin, 30, 1e-5 * len(held)) * scales
    return heads, judge((heads @ rows.T * held).sum(0).T, given, shares.mean(0).flatten())


def _within_quota(found: _Found, own: Tensor) -> Tensor:
    quota = found.clean.sum(0) @ found.transition.clone().fill_diagonal_(0)
    others, kept = found.clean * (1 - own), (found.clean * own).sum(1)
    odds = others.sum(1).clamp_min(1e-30).log() - kept.clamp_min(1e-30).log()
    low, high = torch.zeros_like(quota), torch.full_like(quota, 64)
    for _ in range(16):
        middle = (low + high) / 2
        is_over = (odds - own @ middle).sigmoid() @ own > quota
        low, high = torch.where(is_over, middle, low), torch.where(is_over, high, middle)
    return torch.lerp(own, F.normalize(others, 1, eps=1e-30), (odds - own @ low).sigmoid()[:, None])


def _known(transition: Tensor, logits: Tensor, given: Tensor, shares: Tensor) -> _Found:
    is_noisy = bool(transition.diagonal().min() < 1)
    return _fit(logits, given, shares, is_noisy, lambda _: transition.double(), [])


def _estimate(logits: Tensor, given: Tensor, shares: Tensor) -> _Found:
    classes = len(shares)
    eye, fit = torch.eye(classes).double(), partial(_fit, logits, given, shares, True)
    best = clean = fit(lambda _: eye, [])
    counts = (4 * clean.logits).softmax(1).T @ eye[given]
    partners = eye[counts.fill_diagonal_(-1).argmax(1)]

    def scattered(point: Tensor) -> Tensor:
        wrong = point[0].sigmoid() * 0.8 * (1 - 1 / classes)
        return _transition(wrong, shares.double() ** point[1].sigmoid())

    def confused(point: Tensor) -> Tensor:
        return torch.lerp(eye, partners, point[2:, None].sigmoid() * 0.45) @ scattered(point)

    lowest = clean.loss
    for cost, kind, rates in ((2, scattered, 0), (10 + 2 * classes, confused, classes)):
        if cost < lowest and (tried := fit(kind, [-2, -1] + [-1] * rates)).loss + cost < lowest:
            best, lowest = tried, tried.loss + cost
    return best if shares @ (1 - best.transition.diagonal()) >= 0.03 else clean


def _fit(
    logits: Tensor,
    given: Tensor,
    shares: Tensor,
    is_bounded: bool,
    transition: Callable[[Tensor], Tensor],
    start: list[int],
) -> _Found:
    count, classes = logits.shape
    logits = logits.double() / (float(logits.std(1).mean()) / 2 or 1.0)
    variance, mean = map(float, torch.var_mean(-logits.topk(2).values.diff(), correction=0))
    least = min(6, max(0, mean**2 / variance - 2)) / mean if is_bounded and variance else 0

    def unpack(point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, shift, noise = point.split([1, classes, len(start)])
        scaled = logits * (least + scale.clamp(-8, 4).exp()) + shares.double().log() + shift
        moves = transition(noise)
        return scaled, moves, scaled.softmax(1).clamp_min(1e-30) * moves.T[given]

    def loss(point: Tensor) -> Tensor:
        scaled, _, joint = unpack(point)
        prior = point[1 : 1 + classes].square().sum() / 2 - scaled.log_softmax(1).mean()
        return (prior - joint.sum(1).log().sum()) / count

    point = _descend(loss, logits.new_tensor([0] * (1 + classes) + start), 40, 1e-6)
    scaled, moves, joint = unpack(point)
    clean = F.normalize(joint, 1, eps=1e-300).float()
    return _Found(scaled, moves.float(), float(loss(point)) * count, clean)
