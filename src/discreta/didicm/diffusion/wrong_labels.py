"""How people err, as a forward process that has already run for a while.

A person slips with some probability, and then draws the label again. Slips that land anywhere
give q_t at some t > 0. docs/didicm-method.md writes the model out.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

_CERTAIN = 0.99


@dataclass(frozen=True)
class Mistakes:
    """The methods take the clean label's logits [B, K]. Nothing here is K x K."""

    slip: Tensor
    """ρ, the probability that the label is drawn again."""
    plausibility: float
    """β: a slip lands on softmax(β · logits + attraction), and so anywhere if this is 0."""
    attraction: Tensor
    """[K]"""
    partner: Tensor
    """The class that each class is confused with, [K]."""
    confusion: Tensor
    """r, the probability of that, [K]."""

    @classmethod
    def uniform(cls, slip: float, num_classes: int) -> Self:
        zeros = torch.zeros(num_classes)
        return cls(torch.tensor(slip), 0.0, zeros, torch.arange(num_classes), zeros)

    def __bool__(self) -> bool:
        return bool(self.slip > 0 or self.confusion.any())

    def times(self, factor: float) -> Self:
        return replace(
            self,
            slip=(factor * self.slip).clamp_max(_CERTAIN),
            confusion=(factor * self.confusion).clamp_max(_CERTAIN),
        )

    def joint(self, logits: Tensor, given: Tensor) -> Tensor:
        """Return P(clean label, given label | image), [B, K]."""
        given = given[:, None]
        is_given = given == torch.arange(logits.shape[1])
        slipped = self.slip * self._landing(logits).gather(1, given) + (1 - self.slip) * is_given
        moves = (1 - self.confusion) * slipped + self.confusion * (self.partner == given)
        return logits.softmax(1).clamp_min(1e-20) * moves

    def clean_given(self, logits: Tensor, given: Tensor) -> Tensor:
        """Return P(clean label | image, given label), [B, K]: the exact step back to t = 0."""
        joint = self.joint(logits, given)
        return joint / joint.sum(1, keepdim=True)

    def arrivals(self, logits: Tensor) -> Tensor:
        """Return how many of these images are expected to get each label wrongly, [K]."""
        p0 = logits.softmax(1)
        unconfused = p0 * (1 - self.confusion)
        others = unconfused.sum(1, keepdim=True) - unconfused
        slipped = self.slip * (self._landing(logits) * others).sum(0)
        return slipped.index_add(0, self.partner, p0.sum(0) * self.confusion)

    def _landing(self, logits: Tensor) -> Tensor:
        if not self.plausibility:
            return self.attraction.softmax(0).expand_as(logits)
        return (self.plausibility * logits + self.attraction).softmax(1)
