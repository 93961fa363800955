import math

import pytest
import torch
import torch.nn.functional as F

from discreta.didicm import LogLinearSchedule, forward_marginal, sample_cp, score_entropy
from discreta.didicm.diffusion.solvers import ExactStep
from discreta.didicm.diffusion.wrong_labels import clean_given, transition_of
from discreta.didicm.networks.conditioning import scores_of


@pytest.mark.parametrize(("classes", "wrong"), [(2, 0.1), (5, 0.4), (30, 0.15)])
def test_a_wrong_label_is_a_draw_from_q_t_and_mending_it_is_the_exact_step(classes, wrong):
    signal = 1 - wrong * classes / (classes - 1)
    noise, eye = torch.full((classes,), -math.log(signal)), torch.eye(classes)
    transition = transition_of(wrong, torch.ones(classes))
    torch.testing.assert_close(transition, forward_marginal(eye, noise))
    p0 = torch.randn(classes, classes).softmax(1)
    stepped = ExactStep(-math.log(signal), 0, signal, 1, 1e-9)(eye, forward_marginal(p0, noise))
    torch.testing.assert_close(clean_given(p0, torch.arange(classes), transition), stepped)


def test_the_bayes_head_s_score_entropy_over_all_times_and_labels_is_cross_entropy():
    schedule, classes, count = LogLinearSchedule(eps=1e-9), 4, 4000
    logits, p0 = torch.randn(2, 1, classes, dtype=torch.float64)
    p0, t = p0.softmax(1), (torch.arange(count, dtype=torch.float64) + 0.5) / count
    noise, total = schedule.total_noise(t), 0
    q = forward_marginal(p0, noise)
    for j in range(classes):
        label = torch.full((count,), j)
        loss = score_entropy(scores_of(logits, label, noise), p0, label, t, schedule)
        total += (q[:, j] * loss).mean()
    expected = F.cross_entropy(logits, p0) + (p0 * p0.log()).sum()
    assert float(total) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("steps", [1, 8])
def test_sampling_from_the_bayes_head_ends_at_its_own_distribution(steps):
    logits = 4 * torch.randn(50, 10)
    found = sample_cp(lambda rows, *noisy: scores_of(logits[rows], *noisy), 50, 10, steps).probs
    assert (found - logits.softmax(1)).abs().max() < 1e-4
