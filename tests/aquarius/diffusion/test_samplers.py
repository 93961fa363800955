import pytest
import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler
from support import relative_error, seeded

from discreta.aquarius.diffusion.ddpm import Ddpm
from discreta.aquarius.diffusion.process import CLEAN
from discreta.aquarius.diffusion.samplers import SAMPLERS

MEAN, DEVIATION = 0.5, 0.4
COSINE = {"beta_schedule": "squaredcos_cap_v2"}
PREDICTIONS = pytest.mark.parametrize(
    ("prediction", "kind"), [("x0", "sample"), ("v", "v_prediction")]
)


def assert_samples_as(theirs, name, prediction):
    def network(x, timestep):
        return torch.sin(x + timestep)

    process, timesteps = Ddpm(prediction=prediction), theirs.timesteps.tolist()
    levels = [*map(process.level, timesteps), CLEAN]
    noise = expected = torch.randn(1, 4, 3, 3)
    their_draws, our_draws = seeded(), seeded()
    for t in timesteps:
        expected = theirs.step(network(expected, t), t, expected, generator=their_draws).prev_sample
    found = SAMPLERS[name].run(
        lambda x, step: process.to_clean(x, network(x, timesteps[step]), levels[step]),
        noise,
        levels,
        lambda x, _: x,
        lambda: torch.randn(noise.shape, generator=our_draws),
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@PREDICTIONS
def test_ddim_is_diffusers_ddim_where_their_strides_agree(prediction, kind):
    theirs = DDIMScheduler(**COSINE, clip_sample=False, prediction_type=kind)
    theirs.set_timesteps(10)
    assert_samples_as(theirs, "ddim", prediction)


@PREDICTIONS
@pytest.mark.parametrize("steps", [1, 2, 8, 20])
@pytest.mark.parametrize(
    ("name", "algorithm"), [("dpmpp_2m", "dpmsolver++"), ("dpmpp_2m_sde", "sde-dpmsolver++")]
)
def test_the_multistep_solvers_are_diffusers_own(name, algorithm, steps, prediction, kind):
    theirs = DPMSolverMultistepScheduler(
        **COSINE, algorithm_type=algorithm, prediction_type=kind, timestep_spacing="trailing"
    )
    theirs.set_timesteps(steps)
    assert theirs.timesteps.tolist() == Ddpm().timesteps(steps, SAMPLERS[name].trailing)
    assert_samples_as(theirs, name, prediction)


def from_a_gaussian(name, noise, levels):
    """Sample with the exact denoiser of a Gaussian."""

    def denoise(x, step):
        alpha, sigma = levels[step]
        gain = alpha * DEVIATION**2 / ((alpha * DEVIATION) ** 2 + sigma**2)
        return MEAN + gain * (x - alpha * MEAN)

    return SAMPLERS[name].run(
        denoise, noise, levels, lambda x, _: x, lambda: torch.randn_like(noise)
    )


@pytest.mark.parametrize("name", list(SAMPLERS))
def test_with_the_exact_denoiser_of_a_gaussian_a_sampler_draws_from_it(name):
    process = Ddpm()
    levels = [*map(process.level, process.timesteps(200, SAMPLERS[name].trailing)), CLEAN]
    found = from_a_gaussian(name, torch.randn(50_000), levels)
    assert [found.mean(), found.std()] == pytest.approx([MEAN, DEVIATION], abs=0.015)


@pytest.mark.parametrize(("name", "order"), [("ddim", 1), ("dpmpp_2m", 2)])
def test_halving_the_stride_cuts_the_error_by_the_solver_s_order(name, order):
    process, noise = Ddpm(), torch.randn(100, dtype=torch.float64)

    def exact(timestep):
        alpha, sigma = process.level(timestep)
        return alpha * MEAN + ((alpha * DEVIATION) ** 2 + sigma**2) ** 0.5 * noise

    def error(stride):
        levels = [*map(process.level, range(800, 199, -stride))]
        return relative_error(from_a_gaussian(name, exact(800), levels), exact(200))

    assert error(20) / error(10) == pytest.approx(2**order, rel=0.15)
