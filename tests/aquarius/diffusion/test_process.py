import numpy as np
import torch
from diffusers import DDIMScheduler

from discreta.aquarius.diffusion.process import Process


def scheduler():
    return DDIMScheduler(beta_schedule="squaredcos_cap_v2")


def test_the_schedule_is_diffusers_cosine_on_the_original_s_timesteps():
    torch.testing.assert_close(Process().alpha_bars(), scheduler().alphas_cumprod)
    assert Process().timesteps(20) == np.linspace(0, 999, 20).round()[::-1].tolist()


def test_min_snr_weighs_an_error_in_x0_alike_for_both_predictions():
    (clean, noise), t = torch.randn(2, 3, 4, 2, 2), torch.tensor([50, 500, 900])
    alpha_bar = scheduler().alphas_cumprod[t]
    velocity = scheduler().get_velocity(clean, noise, t)
    outputs = {"x0": clean + 1, "v": velocity - (1 - alpha_bar).rsqrt().view(3, 1, 1, 1)}
    for prediction, output in outputs.items():
        found = Process(prediction=prediction).loss(lambda *_, o=output: o, clean, noise, t, 5)
        torch.testing.assert_close(
            found, (alpha_bar / (1 - alpha_bar)).clamp_max(5), rtol=1e-3, atol=0
        )
