"""Wrong labels, as draws from a forward process that has already run for a while.

A `transition` [K, K] holds the probability that the clean label of a row is given as that of a
column. If wrong labels fall evenly on the other classes, its rows are q_t at some t > 0.
"""

import torch
from torch import Tensor


def transition_of(wrong: Tensor | float, attraction: Tensor) -> Tensor:
    """Return the transition that moves the share `wrong`, in proportion to `attraction` [K]."""
    stay = torch.eye(len(attraction)).to(attraction)
    moves = attraction * (1 - stay)
    return (1 - wrong) * stay + wrong * moves / moves.sum(1, keepdim=True)


def wrong_share(transition: Tensor, shares: Tensor) -> float:
    """Return the share of all labels that is changed, if the classes have these `shares`."""
    return float(shares @ (1 - transition.diagonal()))


def joint_with_given(p0: Tensor, given: Tensor, transition: Tensor) -> Tensor:
    """Return P(clean label, given label), [B, K], if the clean one has the distribution `p0`."""
    return p0.clamp_min(1e-30) * transition.T[given]


def clean_given(p0: Tensor, given: Tensor, transition: Tensor) -> Tensor:
    """Return P(clean label | given label), [B, K]: the exact step from there back to t = 0."""
    joint = joint_with_given(p0, given, transition)
    return joint / joint.sum(1, keepdim=True)
