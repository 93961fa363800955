"""The score-entropy loss, and the draws over which it or a user's own loss is averaged."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from discreta.didicm.diffusion.forward import MIN_TIME, Process, draw_labels, stratified_times
from discreta.didicm.diffusion.schedule import Schedule
from discreta.didicm.diffusion.uniform import UNIFORM


@dataclass(frozen=True)
class Noised:
    """M draws from the forward process, on which a loss judges the network's log scores."""

    p0: Tensor
    """The clean label's distribution, after any mixup and smoothing, [M, K]."""
    t: Tensor
    """The time, [M]."""
    q: Tensor
    """The noisy label's distribution, [M, K]."""
    label: Tensor
    """The noisy label, [M]."""
    process: Process

    def score_entropy(self, log_score: Tensor) -> Tensor:
        """Return the loss [M] of eq. 5, without the schedule's rate."""
        label = self.label.unsqueeze(-1)
        log_q = self.q.log()
        log_target = log_q - log_q.gather(-1, label)
        error = log_score.scatter(-1, label, 0.0) - log_target
        # S(log S - 1) + s - S log s, arranged so that no large terms cancel.
        return self.process.inflow(log_target.exp() * (torch.expm1(error) - error), self.label)


ScoreLoss = Callable[[Tensor, Noised], Tensor]
"""From log scores [M, K], which are 0 at the noisy label, to a loss for each draw, [M]."""
LogitLoss = Callable[[Tensor, Tensor], Tensor]
"""For a network that sees no noise: from logits and p0, [B, K], to losses [B] or their mean."""


def score_entropy(
    log_score: Tensor,
    p0: Tensor,
    noisy_label: Tensor,
    t: Tensor,
    schedule: Schedule,
    process: Process = UNIFORM,
) -> Tensor:
    """Return the loss [B] of `log_score` [B, K] at `noisy_label` [B] and time `t` [B] (eq. 5).

    It is zero at the true scores q_t / q_t[noisy_label], and positive elsewhere. The entry
    of `log_score` at the noisy label counts as 0.
    """
    dtype = torch.promote_types(log_score.dtype, torch.float32)
    t = t.to(dtype)
    q = process.marginal(p0.to(dtype), schedule.total_noise(t))
    noised = Noised(p0, t, q, noisy_label, process)
    return schedule.rate(t) * noised.score_entropy(log_score.to(dtype))


def estimate_loss(
    log_scores: Callable[[Tensor, Tensor], Tensor],
    p0: Tensor,
    uniform: Tensor,
    schedule: Schedule,
    label_mix: float = 0.0,
    weight_by_rate: bool = True,
    min_time: float = MIN_TIME,
    process: Process = UNIFORM,
    loss: ScoreLoss | None = None,
) -> Tensor:
    """Return an estimate [B] of the loss's mean over time and noisy label, from D draws.

    `uniform` [B, D, 2] holds the randomness, and `log_scores` maps labels and total noises
    [B, D] to [B, D, K]. A share `label_mix` of the labels is drawn uniformly, with an importance
    weight: at small t a wrong label is rare and its loss huge, and this evens that out.
    """
    t = stratified_times(uniform[..., 0], min_time)
    p0 = p0.unsqueeze(1)
    total_noise = schedule.total_noise(t)
    q = process.marginal(p0, total_noise)
    proposal = (1 - label_mix) * q + label_mix / q.shape[-1]
    label = draw_labels(proposal, uniform[..., 1:])
    weight = (q.gather(-1, label) / proposal.gather(-1, label)).squeeze(-1)
    if not weight_by_rate:
        weight = weight / schedule.rate(t)
    log_score = log_scores(label.squeeze(-1), total_noise).to(q.dtype)
    log_score = log_score.scatter(-1, label, 0.0).flatten(0, 1)
    clean = p0.expand_as(q).flatten(0, 1)
    noised = Noised(clean, t.flatten(), q.flatten(0, 1), label.flatten(), process)
    losses = noised.score_entropy(log_score) if loss is None else loss(log_score, noised)
    return (weight * (schedule.rate(t) * losses.view_as(t))).mean(1)
