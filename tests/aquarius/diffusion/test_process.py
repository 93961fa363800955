import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler

from discreta.aquarius.diffusion.ddpm import Ddpm


def scheduler():
    return DDIMScheduler(beta_schedule="squaredcos_cap_v2")


def test_the_schedule_is_diffusers_cosine_on_the_original_s_timesteps():
    torch.testing.assert_close(Ddpm().powers()[0].float(), scheduler().alphas_cumprod)
    assert Ddpm().timesteps(20) == np.linspace(0, 999, 20).round()[::-1].tolist()


@pytest.mark.parametrize("schedule", ["linear", "scaled_linear"])
def test_a_linear_schedule_and_clipped_noise_prediction_are_diffusers_own(schedule):
    theirs = DDIMScheduler(beta_schedule=schedule, beta_start=0.001, beta_end=0.01)
    ours, (x, output) = (
        Ddpm(schedule, (0.001, 0.01), prediction="epsilon", clip=True),
        torch.randn(2, 1, 3, 4, 4),
    )
    torch.testing.assert_close(ours.powers()[0].float(), theirs.alphas_cumprod)
    theirs.set_timesteps(10)
    expected = theirs.step(output, 300, x).pred_original_sample
    torch.testing.assert_close(ours.to_clean(x, output, ours.level(300)), expected)


def test_the_loss_weight_grows_as_the_noise_falls_until_its_cap():
    (clean, noise), t = torch.randn(2, 3, 4, 2, 2), torch.tensor([50, 500, 900])
    found = Ddpm().loss(lambda *_: clean + 1, clean, noise, t, largest_weight=4)
    assert found.tolist() == pytest.approx(
        [4, *(1 / (1 - scheduler().alphas_cumprod[t[1:]])).tolist()]
    )


def test_min_snr_weighs_an_error_in_x0_alike_for_both_predictions():
    (clean, noise), t = torch.randn(2, 3, 4, 2, 2), torch.tensor([50, 500, 900])
    alpha_bar = scheduler().alphas_cumprod[t]
    velocity = scheduler().get_velocity(clean, noise, t)
    outputs = {"x0": clean + 1, "v": velocity - (1 - alpha_bar).rsqrt().view(3, 1, 1, 1)}
    for prediction, output in outputs.items():
        found = Ddpm(prediction=prediction).loss(lambda *_, o=output: o, clean, noise, t, 5)
        torch.testing.assert_close(
            found, (alpha_bar / (1 - alpha_bar)).clamp_max(5), rtol=1e-3, atol=0
        )
