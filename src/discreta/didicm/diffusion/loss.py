"""The score-entropy loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from discreta.didicm.diffusion.forward import MIN_TIME, Process, draw_labels, stratified_times
from discreta.didicm.diffusion.schedule import Schedule
from discreta.didicm.diffusion.uniform import UNIFORM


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
    label = noisy_label.unsqueeze(-1)
    log_q = process.marginal(p0.to(dtype), schedule.total_noise(t)).log()
    log_target = log_q - log_q.gather(-1, label)
    error = log_score.to(dtype).scatter(-1, label, 0.0) - log_target
    # S(log S - 1) + s - S log s, arranged so that no large terms cancel.
    terms = log_target.exp() * (torch.expm1(error) - error)
    return schedule.rate(t) * process.inflow(terms, noisy_label)


def estimate_loss(
    log_scores: Callable[[Tensor, Tensor], Tensor],
    p0: Tensor,
    uniform: Tensor,
    schedule: Schedule,
    label_mix: float = 0.0,
    weight_by_rate: bool = True,
    min_time: float = MIN_TIME,
    process: Process = UNIFORM,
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
    label = label.squeeze(-1)
    losses = score_entropy(log_scores(label, total_noise), p0, label, t, schedule, process)
    return (weight * losses).mean(1)
