"""What an `Agreement` says of each image's label."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from discreta.didicm.probe.agreement import Agreement
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.logits import Logits, batch_rows

LEAST_IMAGES = 5
"""A head knows too little of a class with fewer images to doubt that label."""
_ALTERNATIVES = 9


@dataclass(frozen=True)
class Review:
    given: Tensor
    wrong: Tensor
    """The probability that each label is wrong, [N]."""
    alternatives: SoftLabels
    """What the class is if so, the likeliest first."""
    arrivals: Tensor
    """How many images are expected to have got each label wrongly, [K]."""

    @classmethod
    def of(cls, agreement: Agreement, logits: Logits, given: Tensor, doubted: Tensor) -> Self:
        """Only the images in the mask `doubted` can have a wrong label."""
        count, num_classes = logits.shape
        width = min(_ALTERNATIVES, num_classes - 1)
        wrong = torch.zeros(count)
        arrivals = torch.zeros(num_classes)
        classes = given[:, None].repeat(1, width)
        weights = torch.zeros(count, width)
        for rows in batch_rows(count if agreement.mistakes else 0, num_classes):
            calibrated = agreement.calibrated(logits[rows])
            others = agreement.mistakes.clean_given(calibrated, given[rows])
            others = others.scatter(1, given[rows, None], 0.0)
            wrong[rows] = others.sum(1).clamp_max(1) * doubted[rows]
            weights[rows], classes[rows] = others.topk(width)
            arrivals += agreement.mistakes.arrivals(calibrated)
        if agreement.surprise:
            wrong = (wrong.logit() + agreement.surprise).sigmoid()
        weights = F.normalize(weights, 1, eps=1e-30)
        return cls(given, wrong, SoftLabels(classes, weights, num_classes), arrivals)

    @property
    def estimate(self) -> float:
        """The expected number of wrong labels."""
        return float(self.wrong.sum())

    @property
    def suspects(self) -> Tensor:
        """The places of as many images as are expected to be wrong, the likeliest first."""
        return self.wrong.argsort(descending=True, stable=True)[: round(self.estimate)]

    @property
    def labels(self) -> SoftLabels:
        return self._labels(self.wrong)

    def within_quota(self) -> SoftLabels:
        """Return labels to learn from: none loses more images than its `arrivals`.

        Without this limit, a small class that looks like a large one is taken for wrong labels.
        """
        odds = self.wrong.clamp_max(1 - 1e-7).logit()
        low = torch.zeros_like(self.arrivals)
        high = torch.full_like(self.arrivals, 64)
        for _ in range(16):  # each label's log odds of being wrong are lowered by what it takes
            middle = (low + high) / 2
            lost = self.given.bincount((odds - middle[self.given]).sigmoid(), len(middle))
            is_over = lost > self.arrivals
            low = torch.where(is_over, middle, low)
            high = torch.where(is_over, high, middle)
        return self._labels((odds - low[self.given]).sigmoid())

    def _labels(self, wrong: Tensor) -> SoftLabels:
        others = self.alternatives
        wrong = wrong[:, None]
        return SoftLabels(
            torch.cat([self.given[:, None], others.classes], 1),
            torch.cat([1 - wrong, wrong * others.weights], 1),
            others.num_classes,
        )
