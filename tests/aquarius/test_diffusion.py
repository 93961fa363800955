import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from scipy import linalg, stats
from support import DEVICES, TINY_UNET, relative_error

from discreta import DiscretaError, aquarius
from discreta.aquarius import metrics, monitors
from discreta.aquarius.ddim import alpha_bars, ddim_step, ddim_timesteps, diffusion_loss
from discreta.aquarius.denoiser import Denoiser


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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["unpack", "int4", "dense"])
@torch.no_grad()
def test_the_denoiser_is_the_plain_call_across_prompts_sizes_and_batches(device, backend):
    aquarius.save_packed(aquarius.build_unet(**TINY_UNET), "unet")
    unet = aquarius.load_packed(
        "unet", backend, device, None if device == "cuda" else torch.float32
    )
    denoiser = Denoiser(unet, use_graph=device == "cuda")
    for batch, side, steps in [(2, 8, 3), (2, 8, 2), (1, 8, 2), (1, 5, 2), (2, 8, 2)]:
        x, context = torch.randn(batch, 4, side, 8).to(device), torch.randn(batch, 5, 32).to(device)
        mask, timesteps = (
            (torch.arange(5) < torch.randint(1, 6, (batch, 1))).to(device),
            ddim_timesteps(steps),
        )
        denoiser.prepare(x, timesteps, context, mask)
        for step, t in enumerate(timesteps):
            x = torch.randn_like(x)
            expected = unet(x, t, context, encoder_attention_mask=mask).sample
            assert relative_error(denoiser(x, step), expected) < (
                0.03 if device == "cuda" else 1e-4
            )


def test_clip_ratio_by_hand_and_its_interval_narrows():
    def measured(count):
        noise = 0.02 * np.random.default_rng(0).normal(size=(2, count, count))
        return metrics.clip_ratio(
            0.2 + 0.04 * np.eye(count) + noise[0], 0.2 + 0.1 * np.eye(count) + noise[1]
        )

    few, many = measured(10), measured(1000)
    assert many["clip_ratio_low"] < 0.4 < many["clip_ratio_high"] < many["clip_ratio_low"] + 0.04
    assert few["clip_ratio_high"] - few["clip_ratio_low"] > 0.15


def test_saturation_is_scipy_s_regression_on_the_last_eight():
    steps, values = np.arange(12) * 5000, np.random.default_rng(0).random(12)
    line, found = stats.linregress(steps[-8:], values[-8:]), metrics.saturation(steps, values)
    assert found["saturation_slope"] == pytest.approx(line.slope * 10_000)
    assert found["saturation_t"] == pytest.approx(line.slope / line.stderr)


def test_the_frechet_distance_is_the_textbook_one():
    generator = np.random.default_rng(0)
    first, second = generator.normal(size=(2, 99, 4)) @ generator.normal(size=(2, 4, 4))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        a + b - 2 * linalg.sqrtm(a @ b)
    )
    assert metrics.frechet_distance(first, second) == pytest.approx(expected.real)


def test_the_watch_counts_zero_and_flipped_codes():
    unet = aquarius.build_unet(**TINY_UNET)
    watch = monitors.CodeWatch(unet)
    assert watch.measure() == {"zero_share": pytest.approx(0.25, abs=0.01)}  # of uniform weights
    for parameter in unet.parameters():
        parameter.data.neg_()
    found = watch.measure()
    assert found["flip_share"] == pytest.approx(1 - found["zero_share"])


@pytest.mark.parametrize(
    ("layer", "factor", "finding"), [("conv_in", 1e6, "ran away"), ("conv_out", 0, "collapsed")]
)
@torch.no_grad()
def test_the_guards_stop_at_the_third_bad_check_in_a_row(layer, factor, finding):
    unet, arguments = aquarius.build_unet(**TINY_UNET), ((4, 8, 8), torch.randn(1, 5, 32))
    good = monitors.probe(unet, *arguments)
    getattr(unet, layer).weight *= factor
    bad = monitors.probe(unet, *arguments)
    monitors.enforce_guards([bad, good, bad, bad])
    with pytest.raises(DiscretaError, match=finding):
        monitors.enforce_guards([good, bad, bad, bad])
