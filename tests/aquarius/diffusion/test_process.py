import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler

from discreta.aquarius.diffusion.process import (
    alpha_bars,
    ddim_step,
    ddim_timesteps,
    diffusion_loss,
)


def scheduler(prediction="x0"):
    kind = {"x0": "sample", "v": "v_prediction"}[prediction]
    return DDIMScheduler(beta_schedule="squaredcos_cap_v2", clip_sample=False, prediction_type=kind)


def test_the_schedule_is_diffusers_cosine_on_the_original_s_timesteps():
    torch.testing.assert_close(alpha_bars(), scheduler().alphas_cumprod)
    assert ddim_timesteps(20) == np.linspace(0, 999, 20).round()[::-1].tolist()


@pytest.mark.parametrize("prediction", ["x0", "v"])
def test_a_step_is_diffusers_ddim_where_their_strides_agree(prediction):
    theirs, (x, output) = scheduler(prediction), torch.randn(2, 1, 4, 3, 3)
    theirs.set_timesteps(10)
    for t, following in [(900, 800), (100, 0), (0, None)]:
        expected = theirs.step(output, t, x).prev_sample
        torch.testing.assert_close(
            ddim_step(x, output, t, following, prediction), expected, rtol=1e-4, atol=1e-4
        )


def test_min_snr_weighs_an_error_in_x0_alike_for_both_predictions():
    (clean, noise), t = torch.randn(2, 3, 4, 2, 2), torch.tensor([50, 500, 900])
    alpha_bar = scheduler().alphas_cumprod[t]
    velocity = scheduler().get_velocity(clean, noise, t)
    outputs = {"x0": clean + 1, "v": velocity - (1 - alpha_bar).rsqrt().view(3, 1, 1, 1)}
    for prediction, output in outputs.items():
        found = diffusion_loss(lambda *_, o=output: o, clean, noise, t, prediction, min_snr=5)
        torch.testing.assert_close(
            found, (alpha_bar / (1 - alpha_bar)).clamp_max(5), rtol=1e-3, atol=0
        )
