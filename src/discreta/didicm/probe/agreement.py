"""How predictions that have not seen the labels agree with them, and so which are wrong.

The steps and their symbols are those of "How people err" in docs/didicm-method.md.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.didicm.diffusion.wrong_labels import Mistakes
from discreta.didicm.probe.linear import minimize
from discreta.didicm.probe.logits import Logits, enough_rows

EVIDENCE = 2.0
"""The log-likelihood that a parameter must gain: a likelihood-ratio test at about 5%."""
PLAUSIBILITY = 1 / 3
"""β of people's slips. Fitted freely, it is 0.3 to 0.4 on each set of CIFAR-10N."""
HIDDEN = 4.0
"""People's mistakes are at most so many times those that stand out from the model's own."""
LEAST_SKILL = {0.0: 0.55, PLAUSIBILITY: 0.6}
"""By β: how far from guessing to perfect a model must be, to tell such slips from its errors."""
SYSTEMATIC = 0.2
"""The least rate of a confusion. The head learns rarer ones, which so count as slips already."""
RATE_SPREAD = 0.5
"""How much the classes' rates of confusion are expected to differ, in log odds."""
ESTIMATE_SPREAD = 0.5
"""How far off the log odds of a wrong label are expected to be, until a user decides on some."""
FAR_APART = 4.0
"""A class's mean margin, in deviations, from which on the model has no errors of its own."""
FEW_IMAGES = 500
"""In fewer, a handful of plain mistakes often falls short of `EVIDENCE`."""
USUAL_SHARE = 0.05
"""Of slips, where the images are too few to tell."""
_SURE_MARGIN = 10.0
_SKILL_TO_ASSUME = 0.75
_USUAL_SCALE = 3.0  # of prototypes, for when no image can be held out
_UNFORESEEN = 1e-4  # the probability of a mistake that the model does not allow for
_LEAST_FOR_SHIFT = 10  # images of a class


@dataclass(frozen=True)
class Agreement:
    """The clean label follows softmax(scale · logits + bias), and `mistakes` changed it."""

    scale: float
    bias: Tensor
    mistakes: Mistakes
    loss: float
    """The given labels' negative log-likelihood, summed."""
    share: float
    """Of the labels that is wrong."""
    skill: float
    """The model's accuracy by its own account, where 0 is guessing and 1 is perfect."""
    surprise: float = 0.0
    """What a user's decisions add to the log odds that any other label is wrong."""

    def calibrated(self, logits: Tensor) -> Tensor:
        return self.scale * logits + self.bias

    def clean(self, logits: Tensor, given: Tensor) -> Tensor:
        """Return P(clean label | image, given label), [B, K]."""
        return self.mistakes.clean_given(self.calibrated(logits), given)


@dataclass(frozen=True)
class Sample:
    """Images to fit an `Agreement` to."""

    logits: Tensor
    """[N, K], for equally likely classes, from a model that has not seen these labels."""
    given: Tensor
    shares: Tensor
    """Of the classes."""
    known: Tensor
    """The clean label where a user has decided it, and -1 elsewhere."""

    @classmethod
    def of(
        cls,
        logits: Logits,
        labels: Tensor,
        shares: Tensor,
        among: Tensor,
        earlier: Tensor | None = None,
    ) -> Self:
        """Take enough of the images in the mask `among`.

        `earlier` has -1 for most, and the label that an image had before a user decided on it.
        """
        earlier = torch.full_like(labels, -1) if earlier is None else earlier
        given = torch.where(earlier < 0, labels, earlier)
        known = torch.where(earlier < 0, -1, labels)
        rows = among.nonzero().flatten()
        rows = rows[enough_rows(len(rows), len(shares))]
        return cls(logits[rows], given[rows], shares, known[rows])

    def fit(self, mistakes: Mistakes | None = None) -> Agreement:
        """Fit the scale and the bias alone, by default for labels that are all right."""
        fixed = mistakes or Mistakes.uniform(0.0, len(self.shares))
        return self._fit(lambda _: fixed, [], is_bounded=bool(fixed))

    def likeliest(self) -> Agreement:
        """Fit the mistakes too: those that the labels give evidence for, if any."""
        best = self._fit(lambda _: Mistakes.uniform(0.0, len(self.shares)), [])
        if best.loss <= EVIDENCE:
            return best
        least = best.loss - EVIDENCE
        for plausibility, skill in LEAST_SKILL.items():
            tried = self._slips(plausibility)
            if tried.loss < least and tried.skill >= skill:
                best = tried
                least = tried.loss
        least = best.loss - EVIDENCE * (len(self.shares) + 5)  # the partners are chosen, too
        if least > 0:
            tried = self._confusions(best)
            rates = tried.mistakes.confusion
            is_systematic = rates.max() >= SYSTEMATIC or rates.mean() >= SYSTEMATIC / 2
            if tried.loss < least and is_systematic and tried.skill >= LEAST_SKILL[0.0]:
                best = tried
        return best

    def estimate(self, share: float | None = None) -> Agreement:
        """Return the best guess at all the mistakes, or those that come to a known `share`.

        Where people err on hard images, most of their mistakes pass for the model's doubt, and
        the likelihood hardly tells how many. Confident learning's count then decides.
        """
        if share is None and (apart := self._far_apart()):
            return apart
        found = self.likeliest()
        if share is None and found.mistakes.plausibility and not found.mistakes.confusion.any():
            share = min(max(self._confident_count(), found.share), HIDDEN * found.share)
        if share is None:
            return self._sharpened(found)
        if not found.mistakes:
            found = self.fit(Mistakes.uniform(share, len(self.shares)))
        for _ in range(10):  # the share follows the rates only in part
            if abs(found.share - share) < share / 50:
                break
            found = self.fit(found.mistakes.times(share / max(found.share, 1e-9)))
        return self._sharpened(found)

    def assuming_usual_slips(self) -> Agreement | None:
        """Return the fit at `USUAL_SHARE`, if images are few and a good model then doubts one."""
        if len(self.given) >= FEW_IMAGES:
            return None
        found = self.fit(Mistakes.uniform(USUAL_SHARE, len(self.shares)))
        has_suspect = round(found.share * len(self.given)) > 0
        return self._sharpened(found) if has_suspect and found.skill >= _SKILL_TO_ASSUME else None

    def _far_apart(self) -> Agreement | None:
        """If no image lies near a boundary, return that each label on the wrong side is wrong.

        The likelihood cannot show this where all the mistakes go one way, since the head then
        learns them as doubt about the whole class.
        """
        count, classes = self.logits.shape
        top, places = self.logits.topk(2)
        predicted = places[:, 0]
        is_right = predicted == self.given
        sizes = self.given.bincount(minlength=classes)
        keeps_most = 2 * self.given[is_right].bincount(minlength=classes) > sizes
        if is_right.all() or not keeps_most[sizes > 0].all():
            return None
        margins = top[:, 0] - top[:, 1]
        usual = (predicted.bincount(margins) / predicted.bincount())[predicted]
        variance = (margins / usual - 1).square().sum() / max(1, count - classes)
        if not variance * FAR_APART**2 < 1:
            return None
        share = float(1 - is_right.float().mean())
        mistakes = Mistakes.uniform(share * classes / (classes - 1), classes)
        scale = _SURE_MARGIN / float(usual.min())
        bias = self.shares.log()
        loss = -self._likelihood(mistakes, scale * self.logits + bias).log().sum()
        return Agreement(scale, bias, mistakes, float(loss), share, 1.0)

    def _sharpened(self, found: Agreement) -> Agreement:
        """Shift the odds by how many more of the decided labels were wrong than was expected.

        A user who confirms no label has reported only the mistakes, and that measures nothing.
        """
        is_decided = self.known >= 0
        given = self.given[is_decided]
        was_right = given == self.known[is_decided]
        if not (found.mistakes and was_right.any()):
            return found
        right = found.clean(self.logits[is_decided], given).gather(1, given[:, None]).flatten()
        shifts = torch.linspace(-8, 8, 321) * ESTIMATE_SPREAD
        odds = shifts[:, None] - right.logit(1e-6)
        fit = F.logsigmoid(torch.where(was_right, -odds, odds)).sum(1)
        best = (fit - (shifts / ESTIMATE_SPREAD).square() / 2).argmax()
        return replace(found, surprise=float(shifts[best]))

    def _confident_count(self) -> float:
        """Return the share of the images that confidently belong to a class and lack its label.

        A class's threshold is its own images' mean probability (Northcutt et al., 2021).
        """
        probs = self.fit().calibrated(self.logits).softmax(1)
        own = probs.gather(1, self.given[:, None]).flatten()
        thresholds = torch.ones_like(self.shares).scatter_reduce(
            0, self.given, own, "mean", include_self=False
        )
        best, classes = (probs * (probs >= thresholds)).max(1)
        return float((classes != self.given)[best > 0].float().mean().nan_to_num())

    def _slips(self, plausibility: float) -> Agreement:
        usual = replace(Mistakes.uniform(0.0, len(self.shares)), plausibility=plausibility)

        def mistakes(point: Tensor) -> Mistakes:
            """A slip takes no heed of the classes' sizes, or follows them, or lies between."""
            attraction = (point[1].sigmoid() - plausibility) * self.shares.log()
            return replace(usual, slip=0.8 * point[0].sigmoid(), attraction=attraction)

        return self._fit(mistakes, [-2, 0])

    def _confusions(self, slips: Agreement) -> Agreement:
        """Let each class also be taken for the other label that its images have most often."""
        classes = len(self.shares)
        predicted = slips.calibrated(self.logits).argmax(1)
        pairs, counts = (predicted * classes + self.given)[predicted != self.given].unique(
            return_counts=True
        )
        ranks = (
            torch.zeros(classes)
            .long()
            .scatter_reduce(0, pairs // classes, counts * classes + pairs % classes, "amax")
        )
        usual = replace(slips.mistakes, partner=ranks % classes)

        def mistakes(point: Tensor) -> Mistakes:
            """Beyond a half, two classes would trade their names."""
            confusion = 0.45 * (point[1] + RATE_SPREAD * point[2:]).sigmoid() * (ranks > 0)
            return replace(usual, slip=0.8 * point[0].sigmoid(), confusion=confusion)

        return self._fit(mistakes, [-2, -1] + [0] * classes)

    def _least_scale(self) -> float:
        """Return how sure the model has to be, by how far the images keep from its boundaries.

        Where the classes lie far apart, no images are unsure, and a timid model would explain any
        wrong labels. Between two Gaussian classes, a calibrated margin has the mean
        2·(mean/deviation)². This is half of that, less the 2 that one shapeless cloud would give.
        """
        first, second = self.logits.topk(2).values.unbind(1)
        variance, mean = map(float, torch.var_mean(first - second, correction=0))
        return min(6, max(0, mean**2 / variance - 2)) / mean if variance else 0

    def _likelihood(self, mistakes: Mistakes, logits: Tensor) -> Tensor:
        """Return the probability of each given label, and of the clean one too if it is known."""
        joint = mistakes.joint(logits, self.given)
        if (self.known < 0).all():
            return joint.sum(1)
        possible = joint + _UNFORESEEN * logits.softmax(1).clamp_min(1e-20)
        decided = possible.gather(1, self.known.clamp_min(0)[:, None]).flatten()
        return torch.where(self.known < 0, joint.sum(1), decided)

    def _fit(
        self, mistakes: Callable[[Tensor], Mistakes], start: list[int], is_bounded: bool = True
    ) -> Agreement:
        """Fit the scale, the bias, and the numbers that `mistakes` takes, from their `start`.

        Those after the first two belong to one class each, and have a standard normal prior.
        """
        count, classes = self.logits.shape
        prior = self.shares.log()
        if not count:
            return Agreement(_USUAL_SCALE, prior, mistakes(torch.tensor(start)), 0.0, 0.0, 0.0)
        unit = 2 / (float(self.logits.std(1).mean()) or 2)
        least = self._least_scale() if is_bounded else 0
        is_shifted = self.given.bincount(minlength=classes) >= _LEAST_FOR_SHIFT

        def unpack(point: Tensor) -> tuple[Tensor, Tensor, Mistakes]:
            scale, shift, rest = point.split([1, classes, len(start)])
            shift = shift * is_shifted
            shift = shift - is_shifted * shift.sum() / is_shifted.sum().clamp_min(1)
            return least + unit * scale.clamp(-8, 4).exp(), prior + shift, mistakes(rest)

        def loss(point: Tensor) -> Tensor:
            scale, bias, made = unpack(point)
            logits = scale * self.logits + bias
            misfit = -self._likelihood(made, logits).double().log().sum()
            # One imagined image of a random class keeps the scale finite where nothing is mistaken.
            misfit = misfit - logits.log_softmax(1).mean() + (bias - prior).square().sum() / 2
            misfit = misfit + point[1 + classes + 2 :].square().sum() / 2
            if point.requires_grad:
                (point.grad,) = torch.autograd.grad(misfit / count, point)
            return misfit.detach() / count

        point = minimize(loss, torch.tensor([0.0] * (1 + classes) + start), 40, 1e-6)
        scale, bias, made = unpack(point)
        logits = scale * self.logits + bias
        own = made.clean_given(logits, self.given).gather(1, self.given[:, None])
        accuracy = logits.softmax(1).amax(1).mean()
        guessing = 1 / classes
        return Agreement(
            float(scale),
            bias,
            made,
            float(loss(point)) * count,
            float(1 - own.mean()),
            float((accuracy - guessing) / (1 - guessing)),
        )
