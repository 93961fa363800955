import pytest
import torch
from diffusers import DDIMScheduler

from discreta.aquarius.diffusion.process import CLEAN, Process
from discreta.aquarius.diffusion.samplers import SAMPLERS, ddim


def network(x, timestep):
    return torch.sin(x + timestep)


@pytest.mark.parametrize(("prediction", "kind"), [("x0", "sample"), ("v", "v_prediction")])
def test_ddim_is_diffusers_ddim_where_their_strides_agree(prediction, kind):
    theirs = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2", clip_sample=False, prediction_type=kind
    )
    theirs.set_timesteps(10)
    process, timesteps = Process(prediction=prediction), theirs.timesteps.tolist()
    levels = [*map(process.level, timesteps), CLEAN]
    noise = expected = torch.randn(1, 4, 3, 3)
    for t in timesteps:
        expected = theirs.step(network(expected, t), t, expected).prev_sample

    def denoise(x, step):
        return process.to_clean(x, network(x, timesteps[step]), levels[step])

    found = ddim(denoise, noise, levels, lambda x, _: x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", list(SAMPLERS))
def test_with_the_exact_denoiser_of_a_gaussian_a_sampler_draws_from_it(name):
    mean, deviation, process = 0.5, 0.4, Process()
    levels = [*map(process.level, process.timesteps(200)), CLEAN]

    def denoise(x, step):
        signal, spread = levels[step]
        gain = signal * deviation**2 / ((signal * deviation) ** 2 + spread**2)
        return mean + gain * (x - signal * mean)

    found = SAMPLERS[name](denoise, torch.randn(50_000), levels, lambda x, _: x)
    assert [found.mean(), found.std()] == pytest.approx([mean, deviation], abs=0.015)
