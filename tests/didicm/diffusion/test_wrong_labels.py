import math

import pytest
import torch
import torch.nn.functional as F

from discreta.didicm import LogLinearSchedule, forward_marginal, sample_cp, score_entropy
from discreta.didicm.diffusion.uniform import ExactStep
from discreta.didicm.diffusion.wrong_labels import Mistakes
from discreta.didicm.networks.conditioning import scores_of


@pytest.mark.parametrize(("classes", "wrong"), [(2, 0.1), (5, 0.4), (30, 0.15)])
def test_a_wrong_label_is_a_draw_from_q_t_and_correcting_it_is_the_exact_step(classes, wrong):
    signal = 1 - wrong * classes / (classes - 1)
    noise, eye = torch.full((classes,), -math.log(signal)), torch.eye(classes)
    logits = torch.randn(classes, classes)
    step = ExactStep(-math.log(signal), signal, 1, 1e-9)
    clean = Mistakes.uniform(1 - signal, classes).clean_given(logits, torch.arange(classes))
    torch.testing.assert_close(clean, step(eye, forward_marginal(logits.softmax(1), noise)))


def test_mistakes_equal_a_dense_transition_for_each_image():
    logits, given, eye = torch.randn(7, 4), torch.randint(4, (7,)), torch.eye(4)
    attraction, partner, rate = torch.randn(4), torch.tensor([1, 0, 0, 2]), torch.rand(4) / 2
    mistakes = Mistakes(torch.tensor(0.3), 0.4, attraction, partner, rate)
    slips = 0.7 * eye + 0.3 * (0.4 * logits + attraction).softmax(1)[:, None]
    dense = logits.softmax(1)[..., None] * torch.lerp(slips, eye[partner], rate[:, None])
    torch.testing.assert_close(mistakes.joint(logits, given), dense[torch.arange(7), :, given])
    torch.testing.assert_close(mistakes.arrivals(logits), (dense * (1 - eye)).sum((0, 1)))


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
    assert (found - logits.softmax(1)).abs().max() < 3e-4  # a step divides rounding by 1e-3
