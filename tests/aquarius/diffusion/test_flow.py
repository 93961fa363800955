import diffusers
import numpy as np
import pytest
import torch
from support import relative_error, seeded

from discreta.aquarius.diffusion.flow import Flow
from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.diffusion.matching import picture_errors
from discreta.aquarius.diffusion.samplers import SAMPLERS
from discreta.aquarius.export.steps import step_table
from discreta.aquarius.pipeline.rehearsal import rehearse
from discreta.aquarius.pipeline.stepping import SchedulerSteps, SolverSteps, check_scheduler

MEAN = 0.5
DEVIATION = 0.3


def drawn(steps, noise):
    """Sample with the exact network of a Gaussian, in closed form."""

    def network(x, step):
        sigma = (steps.timesteps[step] + 1) / 1000
        variance = ((1 - sigma) * DEVIATION) ** 2 + sigma**2
        centred = x - (1 - sigma) * MEAN
        clean = MEAN + (1 - sigma) * DEVIATION**2 / variance * centred
        return clean if steps.process.prediction == "x0" else sigma / variance * centred - clean

    return steps.run(network, steps.start(noise, None), lambda x, _: x, seeded())


def test_the_loss_is_the_error_of_the_velocity_along_the_straight_path():
    clean, noise = torch.randn(2, 3, 2, 4, 4)
    sigma = torch.tensor([0.001, 0.25, 1]).view(-1, 1, 1, 1)
    timesteps = torch.tensor([0, 249, 999])
    expected = (torch.lerp(clean, noise, sigma).sin() - (noise - clean)).square().mean((1, 2, 3))
    found = Flow(prediction="v").loss(lambda x, _: x.sin(), clean, noise, timesteps)
    torch.testing.assert_close(found, expected)


def test_ddim_on_a_flow_is_diffusers_euler():
    theirs = diffusers.FlowMatchEulerDiscreteScheduler()
    theirs.set_timesteps(sigmas=[1, 0.8, 0.6, 0.4, 0.2])
    x = noise = torch.randn(1, 2, 4, 4)
    for t in theirs.timesteps:
        x = theirs.step(torch.sin(x + t / 1000), t, x).prev_sample
    ours = SolverSteps(Flow(prediction="v"), SAMPLERS["ddim"], 5)
    times = [(t + 1) / 1000 for t in ours.timesteps]
    found = ours.run(lambda x, step: torch.sin(x + times[step]), noise, lambda x, _: x, None)
    torch.testing.assert_close(found, x)


@pytest.mark.parametrize("prediction", ["x0", "v"])
@pytest.mark.parametrize("solver", SAMPLERS)
def test_every_solver_carries_pure_noise_to_a_gaussian(solver, prediction):
    steps = SolverSteps(Flow(prediction=prediction), SAMPLERS[solver], 100)
    noise = torch.randn(1, 1, 64, 64)
    found = drawn(steps, noise)
    assert (found.mean(), found.std()) == pytest.approx((MEAN, DEVIATION), abs=0.02)
    if not solver.endswith("sde"):
        assert relative_error(found, MEAN + DEVIATION * noise) < 0.02


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("FlowMatchEulerDiscrete", {"shift": 3}),
        ("FlowMatchHeunDiscrete", {}),
        ("UniPCMultistep", {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}),
        ("DPMSolverMultistep", {}),
        ("EulerDiscrete", {}),
    ],
)
def test_diffusers_schedulers_of_flows_and_of_betas_sample_a_flow(kind, keys):
    process = Flow(prediction="v")
    scheduler = getattr(diffusers, f"{kind}Scheduler")(**keys)
    check_scheduler(process, scheduler)
    rehearse(process, scheduler, 20, 10)
    found = drawn(SchedulerSteps(process, scheduler, 100, 0, "cpu"), torch.randn(1, 1, 64, 64))
    assert (found.mean(), found.std()) == pytest.approx((MEAN, DEVIATION), abs=0.03)


def test_every_drawn_timestep_is_on_the_path_and_has_a_finite_weight():
    process = Flow()
    timesteps = process.draw_timesteps(np.random.default_rng(0), 10_000)
    assert 0 <= timesteps.min() < 100 < 900 < timesteps.max() <= 999
    ends = torch.tensor([0, 999])
    x = torch.randn(2, 1, 4, 4)
    assert picture_errors(process, x, ends, 8, 12).isfinite().all()
    assert process.loss(lambda x, _: x, x, -x, ends, min_snr=5).isfinite().all()


def test_the_exported_table_of_a_flow_starts_with_euler_s_step():
    steps = SolverSteps(Flow(prediction="v"), SAMPLERS["dpmpp_2m"], 4)
    first, second, *_ = step_table(steps, Guidance(1))
    assert (first["estimate"], first["latents"], first["estimates"]) == ([1, -1], 0.75, [0.25])
    assert second["estimates"] == pytest.approx([1 / 3])  # pure noise gives no slope
