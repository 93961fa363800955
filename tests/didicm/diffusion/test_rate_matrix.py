import pytest
import scipy.linalg
import torch
from support import DEVICES, seeded

from discreta import DiscretaError, didicm
from discreta.didicm import RateMatrix
from discreta.didicm.diffusion.loss import estimate_loss

DOUBLE = torch.float64
SCHEDULE = didicm.LogLinearSchedule()
EYE = torch.eye(6, dtype=DOUBLE)


def from_moves(moves):
    return moves - moves.sum(0).diag()


PROCESSES = {
    "ordinal": RateMatrix.ordinal(6),
    "lopsided": RateMatrix(from_moves(torch.rand(6, 6, generator=seeded()) ** 3)),
    "one-way ring": RateMatrix(from_moves(EYE.roll(1, 0))),
    "slow chain": RateMatrix(from_moves(0.2 * (EYE.roll(1, 0).tril() + EYE.roll(-1, 0).triu()))),
}
processes = pytest.mark.parametrize("process", PROCESSES.values(), ids=list(PROCESSES))


def dense_marginal(process, p0, noise):
    transitions = scipy.linalg.expm((noise.cpu().double()[:, None, None] * process.rates).numpy())
    return (torch.from_numpy(transitions).to(p0) @ p0[..., None])[..., 0]


def true_scores(process, p0):
    def score_fn(rows, label, noise):
        log_q = dense_marginal(process, p0[rows], noise).log()
        return log_q - log_q.gather(1, label[:, None])

    return score_fn


DEFECTIVE = RateMatrix([[-1, 0, 4], [1, -1, 0], [0, 1, -4]])  # -3 twice, with one eigenvector


@pytest.mark.parametrize("process", [*PROCESSES.values(), DEFECTIVE, RateMatrix.ordinal(40)])
def test_the_marginal_is_the_dense_matrix_exponential(process):
    count = len(process.rates)
    p0 = torch.cat([torch.randn(3, count).softmax(1), torch.eye(count)[:3]]).double()
    p0 /= p0.sum(1, keepdim=True)
    noise = torch.tensor([0, 7, 1e4, 1e-3, 0.5, 2], dtype=DOUBLE)
    expected = dense_marginal(process, p0, noise)
    found = didicm.forward_marginal(p0, noise, process)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    with torch.autocast("cpu", torch.bfloat16):
        single = didicm.forward_marginal(p0.float(), noise.float(), process)
    torch.testing.assert_close(single.double(), expected, rtol=1e-4, atol=1e-15)


def test_the_ordinal_process_prefers_near_classes_and_mixes_as_fast_as_the_uniform_one():
    process = RateMatrix.ordinal(30)
    assert process.rates[1, 0] / process.rates[3, 0] == pytest.approx(9)
    assert torch.linalg.eigvalsh(process.rates)[-2] == pytest.approx(-1)


def test_the_uniform_matrix_gives_the_loss_of_the_uniform_process():
    dense = RateMatrix(1 / 6 - EYE)
    arguments = torch.randn(6, 6), EYE.float(), torch.randint(6, (6,)), torch.rand(6), SCHEDULE
    torch.testing.assert_close(
        didicm.score_entropy(*arguments, dense), didicm.score_entropy(*arguments), rtol=1e-4, atol=0
    )


@processes
def test_the_loss_weighs_each_score_by_the_rate_into_the_noisy_label(process):
    p0 = torch.randn(6, 6, dtype=DOUBLE).softmax(1)
    t = torch.rand(6, dtype=DOUBLE)
    label = torch.arange(6)
    truth = true_scores(process, p0)(label, label, SCHEDULE.total_noise(t))
    guess = torch.randn(6, 6, dtype=DOUBLE).fill_diagonal_(0)
    terms = truth.exp() * (truth - 1) + guess.exp() - truth.exp() * guess
    expected = SCHEDULE.rate(t) * (process.rates * terms).sum(1)
    found = didicm.score_entropy(guess, p0, label, t, SCHEDULE, process)
    torch.testing.assert_close(found, expected)


def test_the_loss_is_finite_where_a_label_is_all_but_out_of_reach():
    eye = torch.eye(40)
    chain = RateMatrix(from_moves(eye.roll(1, 0).tril() + eye.roll(-1, 0).triu()))
    table = torch.randn(40, 40, requires_grad=True)
    uniform = torch.rand(40, 64, 2)
    loss = estimate_loss(lambda j, _: table[j], eye, uniform, SCHEDULE, 0.5, process=chain)
    loss.mean().backward()
    assert loss.isfinite().all()
    assert table.grad.isfinite().all()


@processes
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("sample", "options", "tolerance"),
    [
        (didicm.sample_cp, {"steps": 1}, 1e-5),
        (didicm.sample_cp, {"steps": 8, "label_choice": "sample", "queries": 2}, 1e-5),
        (didicm.sample_full, {"steps": 3}, 1e-5),
        (didicm.sample_cl, {"particles": 20_000}, 0.015),
        (didicm.sample_cp, {"solver": "euler", "steps": 100, "start": 0.9}, 0.02),
        (didicm.sample_full, {"solver": "euler", "steps": 60, "start": 0.8}, 0.03),
        (didicm.sample_cl, {"solver": "euler", "steps": 60, "start": 0.8, "particles": 2000}, 0.05),
    ],
)
def test_every_sampler_and_solver_recovers_the_posterior_from_true_scores(
    process, sample, options, tolerance, device
):
    p0 = torch.tensor([[0.5, 0.02, 0.03, 0.3, 0.05, 0.1], [0.02, 0.04, 0.8, 0.02, 0.1, 0.02]])
    p0 = p0.to(device)
    found = sample(true_scores(process, p0), 2, 6, process=process, device=device, **options)
    assert (found.probs - p0).abs().max() < tolerance


@processes
@pytest.mark.parametrize("solver", ["exact", "euler"])
def test_wild_scores_still_give_distributions(process, solver):
    def wild(rows, label, noise):
        return 200 * torch.randn(len(rows), 6)

    found = didicm.sample_cp(wild, 50, 6, solver=solver, process=process).probs
    assert (found >= 0).all()
    torch.testing.assert_close(found.sum(1), torch.ones(50))


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ("ordinal", "real numbers"),
        ([[-1, 1], [1]], "real numbers"),
        ([[-1j, 1], [1j, -1]], "real numbers"),
        ([[-1, 1, 0], [1, -1, 0]], "square"),
        ([[0.0]], "2 to 1,000 classes"),
        ([[-1, float("nan")], [1, -1]], "inf or nan"),
        ([[1, -1], [-1, 1]], "negative at"),
        ([[0.9, 0.1], [0.1, 0.9]], "subtract each column's sum"),
        ([[-1, 1], [2, -2]], "transpose"),
        ([[-1, 0], [1, 0]], "never gets from class 1 to class 0"),
        ([[-1, 1, 1e-14], [1, -1, 0], [1e-14, 0, -1e-14]], "billion"),
    ],
)
def test_what_is_no_usable_rate_matrix_is_refused(rates, message):
    with pytest.raises(DiscretaError, match=message):
        RateMatrix(rates)
