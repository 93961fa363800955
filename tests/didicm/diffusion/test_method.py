import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, seeded
from torch.quasirandom import SobolEngine

from discreta import DiscretaError, didicm
from discreta.didicm.diffusion.loss import estimate_loss
from discreta.didicm.diffusion.schedule import SCHEDULES

DOUBLE = torch.float64


LOG_LINEAR = didicm.LogLinearSchedule()


schedules = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=list(SCHEDULES))


def posterior(images=3, classes=7):
    return (2 * torch.randn(images, classes, dtype=DOUBLE)).softmax(1)


def true_scores(p0):
    def score_fn(rows, label, total_noise):
        log_q = didicm.forward_marginal(p0[rows], total_noise).log()
        return log_q - log_q.gather(1, label[:, None])

    return score_fn


def arbitrary_scores(images, classes):
    table = torch.randn(images, classes, classes, dtype=DOUBLE)
    return lambda rows, label, noise: table[rows, label] / (1 + noise[:, None])


@schedules
def test_the_rate_is_the_derivative_of_a_noise_that_ends_near_uniform(schedule):
    t = torch.linspace(0, 1, 11, dtype=DOUBLE, requires_grad=True)
    (derivative,) = torch.autograd.grad(schedule.total_noise(t).sum(), t)
    torch.testing.assert_close(schedule.rate(t), derivative)
    assert torch.exp(-schedule.total_noise(t))[-1] < 1.1e-3


def test_noising_is_the_matrix_exponential_for_hard_and_soft_labels():
    p0 = torch.cat([posterior(), torch.eye(7, dtype=DOUBLE)[:2]])
    noise = torch.tensor([0, 1e-3, 0.5, 2, 7], dtype=DOUBLE)
    rates = (torch.ones(7, 7, dtype=DOUBLE) - 7 * torch.eye(7)) / 7
    expected = (torch.matrix_exp(noise[:, None, None] * rates) @ p0[:, :, None])[..., 0]
    torch.testing.assert_close(didicm.forward_marginal(p0, noise), expected)


@schedules
def test_the_loss_is_equation_5_and_zero_at_the_true_scores(schedule):
    p0, label, t = posterior(), torch.tensor([0, 3, 6]), torch.tensor([1e-3, 0.4, 1], dtype=DOUBLE)
    truth = true_scores(p0)(torch.arange(3), label, schedule.total_noise(t))
    assert didicm.score_entropy(truth, p0, label, t, schedule).abs().max() < 1e-12
    guess = torch.randn(3, 7, dtype=DOUBLE)
    log_s, target = guess.scatter(1, label[:, None], 0), truth.exp()
    terms = target * (truth - 1) + log_s.exp() - target * log_s
    found = didicm.score_entropy(guess, p0, label, t, schedule)
    torch.testing.assert_close(found, schedule.rate(t) / 7 * terms.sum(1))
    assert (found > 0).all()


def test_the_loss_and_its_gradient_are_finite_at_the_smallest_time_in_16_bits():
    log_score = torch.randn(2, 1000, dtype=torch.float16, requires_grad=True)
    p0, t = F.one_hot(torch.tensor([0, 0]), 1000).float(), torch.full((2,), 1e-3)
    loss = didicm.score_entropy(log_score, p0, torch.tensor([0, 1]), t, LOG_LINEAR)
    loss.mean().backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite().all()
    assert log_score.grad.isfinite().all()


@pytest.mark.parametrize(("draws", "label_mix"), [(1, 0), (8, 0), (8, 0.5)])
def test_any_number_of_draws_estimates_the_loss_that_quadrature_gives(draws, label_mix):
    p0, table = torch.tensor([[0.7, 0.3, 0]], dtype=DOUBLE), torch.randn(3, 3, dtype=DOUBLE)

    def network(label, noise):
        return table[label] * torch.exp(-noise)[..., None]

    t = 1e-3 + 0.999 * (torch.arange(4000, dtype=DOUBLE) + 0.5) / 4000
    noise, expected = LOG_LINEAR.total_noise(t), 0
    for j in range(3):
        label = torch.full((4000,), j)
        losses = didicm.score_entropy(network(label, noise), p0, label, t, LOG_LINEAR)
        expected += (didicm.forward_marginal(p0, noise)[:, j] * losses).mean()
    uniform = SobolEngine(2 * draws, True, 0).draw(2**19 // draws, dtype=DOUBLE).view(-1, draws, 2)
    found = estimate_loss(network, p0.expand(len(uniform), -1), uniform, LOG_LINEAR, label_mix)
    assert found.mean() == pytest.approx(float(expected), rel=0.03)


def dense_euler(matrix_at, images, classes, steps):
    """Equation 6, for score matrices [B, to, from]."""
    p = torch.full((images, classes), 1 / classes, dtype=DOUBLE)
    for t in torch.linspace(1, 1e-5, steps, dtype=DOUBLE):
        scores = matrix_at(p, LOG_LINEAR.total_noise(t).expand(images))
        rates = (scores - torch.diag_embed(scores.sum(1))) * LOG_LINEAR.rate(t) / classes
        p = (p + (1 - 1e-5) / steps * (rates @ p[:, :, None])[..., 0]).clamp(0, 1)
        p = p / p.sum(1, keepdim=True)
    return p


@pytest.mark.parametrize("choice", ["argmin", "argmax"])
def test_euler_cp_is_the_dense_form(choice):
    score_fn = arbitrary_scores(3, 7)

    def matrix_at(p, noise):
        label = getattr(p, choice)(1)
        q = score_fn(torch.arange(3), label, noise).scatter(1, label[:, None], 0).softmax(1)
        return q[:, :, None] / q[:, None, :]

    found = didicm.sample_cp(score_fn, 3, 7, 8, "euler", label_choice=choice, dtype=DOUBLE)
    torch.testing.assert_close(found.probs, dense_euler(matrix_at, 3, 7, 8), rtol=0, atol=1e-12)


def test_the_full_sampler_is_the_dense_form_with_a_query_for_each_column():
    score_fn = arbitrary_scores(3, 7)

    def matrix_at(p, noise):
        columns = [score_fn(torch.arange(3), torch.full((3,), j), noise) for j in range(7)]
        return torch.stack(columns, 2).exp()

    found = didicm.sample_full(score_fn, 3, 7, 5, "euler", dtype=DOUBLE)
    torch.testing.assert_close(found.probs, dense_euler(matrix_at, 3, 7, 5))
    assert found.nfe == 35


@schedules
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [1, 2, 8])
def test_exact_cp_recovers_the_posterior_from_true_scores(schedule, steps, device):
    p0 = posterior().to(device)
    options = {"schedule": schedule, "device": device, "generator": seeded()}
    for extra in ({}, {"label_choice": "sample", "queries": 3}, {"spacing": 2}):
        found = didicm.sample_cp(true_scores(p0), 3, 7, steps, **options, **extra)
        assert (found.probs - p0).abs().sum(1).max() < 2e-3


def test_the_exact_full_sampler_passes_through_every_marginal():
    p0 = posterior()
    found = didicm.sample_full(true_scores(p0), 3, 7, 4, dtype=DOUBLE, trajectory=True)
    noise = LOG_LINEAR.total_noise(torch.tensor(found.times, dtype=DOUBLE))[:, None]
    torch.testing.assert_close(
        found.trajectory, didicm.forward_marginal(p0, noise), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("solver", "steps", "tolerance"), [("exact", 2, 0.015), ("euler", 200, 0.04)]
)
def test_cl_recovers_the_posterior_from_true_scores(solver, steps, tolerance, device):
    p0 = posterior().to(device)
    particles = 20_000 if solver == "exact" else 3000
    found = didicm.sample_cl(
        true_scores(p0), 3, 7, steps, particles, solver, seeded(), device=device
    )
    assert (found.probs - p0).abs().max() < tolerance


def test_cl_asks_each_image_and_label_once_a_step_and_in_chunks():
    asked, score_fn = [], true_scores(posterior())

    def recording(rows, label, noise):
        assert len(rows) <= 3
        asked.extend(zip(rows.tolist(), label.tolist(), noise.tolist(), strict=True))
        return score_fn(rows, label, noise)

    found = didicm.sample_cl(recording, 3, 7, particles=64)
    assert len(asked) == len(set(asked)) == pytest.approx(3 * found.nfe)


@pytest.mark.parametrize("sample", [didicm.sample_cp, didicm.sample_cl, didicm.sample_full])
@pytest.mark.parametrize("solver", ["exact", "euler"])
def test_wild_scores_still_give_distributions(sample, solver):
    found = sample(lambda rows, *_: 200 * torch.randn(len(rows), 7), 50, 7, solver=solver)
    assert (found.probs >= 0).all()
    torch.testing.assert_close(found.probs.sum(1), torch.ones(50))


def test_an_unknown_solver_is_refused():
    with pytest.raises(DiscretaError, match="exact or euler"):
        didicm.sample_cp(true_scores(posterior()), 3, 7, solver="heun")
