"""What users of diffusers expect of a pipeline."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import huggingface_hub
import numpy as np
import pytest
import torch
from support import picture, seeded

from discreta import DiscretaError
from discreta.aquarius import AquariusPipeline, load_packed
from discreta.aquarius.diffusion.ddpm import Ddpm
from discreta.aquarius.pipeline.stepping import SchedulerSteps, describing_scheduler
from discreta.aquarius.storage.model_file import ModelFile

PROMPT, OTHER = "a photo of a 01", "a photo of a =A1"
COMMIT = "0" * 40
GAUSSIAN = (0.5, 0.6)
pytestmark = pytest.mark.filterwarnings("ignore:__array_")  # in diffusers


def load(path, **options):
    return AquariusPipeline.from_pretrained(path, "dense", dtype=torch.float32, **options)


def latents(pipeline, prompt=PROMPT, seed=0, **options):
    return pipeline(prompt, generator=seeded(seed), output_type="latent", **options).images


def drawn_gaussian(process, steps):
    """Return the mean and the deviation of what `steps` draw with GAUSSIAN's exact denoiser."""
    mean, deviation = GAUSSIAN

    def network(x, step):
        alpha, sigma = process.level(round(steps.timesteps[step]))
        gain = alpha * deviation**2 / ((alpha * deviation) ** 2 + sigma**2)
        clean = mean + gain * (x - alpha * mean)
        return clean if process.prediction == "x0" else (alpha * x - clean) / sigma

    x = steps.run(network, steps.start(torch.randn(1, 1, 64, 64), None), lambda x, _: x, seeded())
    return float(x.mean()), float(x.std())


def test_on_native_a_picture_has_the_same_bits_alone_and_in_a_batch(aquarius_run):
    pipeline = AquariusPipeline.from_pretrained(aquarius_run, "native")
    options = {"generator": [seeded(1), seeded(0), seeded(2)], "output_type": "latent"}
    together = pipeline([OTHER, PROMPT, "01"], **options).images
    assert torch.equal(together[1:2], latents(pipeline))


@pytest.fixture(scope="module")
def shared(aquarius_run):
    return load(aquarius_run)


@pytest.fixture
def pipeline(shared):
    yield shared
    shared.scheduler = None
    shared.unload_lora_weights()


@pytest.fixture
def upload(monkeypatch, tmp_path):
    """Put a folder into an empty cache of the hub's client, which is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def upload(folder, name):
        repository = tmp_path / "hub" / f"models--someone--{name}"
        shutil.copytree(folder, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(COMMIT)

    return upload


@pytest.mark.filterwarnings("ignore:HeunDiscreteScheduler leaves noise")
@pytest.mark.parametrize("kind", ["DDPM", "EulerDiscrete", "DPMSolverMultistep", "HeunDiscrete"])
def test_an_assigned_scheduler_gives_what_diffusers_own_loop_gives(pipeline, kind):
    before, own = latents(pipeline), pipeline.scheduler
    scheduler = pipeline.scheduler = getattr(diffusers, f"{kind}Scheduler").from_config(own.config)
    found = latents(pipeline, num_inference_steps=3, guidance_scale=1)
    text, generator = pipeline.encode_prompt(PROMPT).wanted, seeded()
    options = {"generator": generator} if kind == "DDPM" else {}
    scheduler.set_timesteps(3)
    x = torch.randn(found.shape, generator=generator) * scheduler.init_noise_sigma
    for t in scheduler.timesteps:
        seen = scheduler.scale_model_input(x, t)
        output = pipeline.unet(seen, t, text.context, encoder_attention_mask=text.mask)
        x = scheduler.step(output.sample, t, x, **options).prev_sample
    torch.testing.assert_close(found, x, rtol=0, atol=1e-3)
    with pytest.raises(DiscretaError, match="scheduler = None"):
        pipeline(PROMPT, solver="ddim")
    pipeline.scheduler = own
    assert torch.equal(latents(pipeline), before)


@pytest.mark.parametrize("prediction", ["x0", "v"])
@pytest.mark.parametrize(
    "make",
    [
        lambda own: diffusers.EulerAncestralDiscreteScheduler.from_config(own),
        lambda own: diffusers.PNDMScheduler.from_config(own, skip_prk_steps=True),
        lambda own: diffusers.UniPCMultistepScheduler.from_config(own),
        lambda own: diffusers.DDIMScheduler(clip_sample=False),  # another schedule, and ε
        lambda own: diffusers.EulerDiscreteScheduler(use_karras_sigmas=True),
    ],
)
def test_any_schedule_and_prediction_type_lead_to_a_gaussian_s_own_distribution(make, prediction):
    process = Ddpm(prediction=prediction)
    steps = SchedulerSteps(process, make(describing_scheduler(process).config), 60, 0, "cpu")
    assert drawn_gaussian(process, steps) == pytest.approx(GAUSSIAN, abs=0.05)


@pytest.mark.parametrize(
    "kind", ["DPMSolverMultistep", "UniPCMultistep", "DEISMultistep", "SASolver", "KDPM2Discrete"]
)
def test_karras_sigmas_that_repeat_a_timestep_lead_to_the_gaussian(pipeline, kind):
    make = getattr(diffusers, f"{kind}Scheduler").from_config
    pipeline.scheduler = scheduler = make(pipeline.scheduler.config, use_karras_sigmas=True)
    steps = SchedulerSteps(Ddpm(), scheduler, 60, 0, "cpu")
    assert len(set(steps.timesteps)) < len(steps.timesteps)
    assert drawn_gaussian(Ddpm(), steps) == pytest.approx(GAUSSIAN, abs=0.1)
    assert latents(pipeline, num_inference_steps=16, guidance_scale=1).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("DPMSolverMultistepInverse", {}, "does not converge"),
        ("DPMSolverMultistep", {"use_beta_sigmas": True}, "does not converge"),
        ("RePaint", {}, "cannot take 8 steps"),
        ("UnCLIP", {}, "cannot take 8 steps"),
        ("LCM", {"original_inference_steps": 4}, "cannot take 8 steps"),
    ],
)
def test_a_scheduler_that_would_fail_is_refused_before_the_unet_runs(
    pipeline, kind, options, message
):
    make = getattr(diffusers, f"{kind}Scheduler").from_config
    pipeline.scheduler = make(pipeline.scheduler.config, **options)
    with (
        pipeline.unet.conv_in.register_forward_hook(lambda *_: pytest.fail("it ran")),
        pytest.raises(DiscretaError, match=message),
    ):
        pipeline(PROMPT, num_inference_steps=8)


def test_a_scheduler_clips_only_if_the_model_or_the_user_asks_for_it(pipeline):
    found = {}
    for name, options in {
        "own": {},
        "no": {"clip_sample": False},
        "yes": {"clip_sample": True},
    }.items():
        pipeline.scheduler = diffusers.DDIMScheduler(**options)
        found[name] = latents(pipeline, guidance_scale=1e5, guidance_interval=(0, 999))
    assert torch.equal(found["own"], found["no"])
    assert found["yes"].abs().max() <= 1 < found["no"].abs().max()


def test_threads_may_share_a_scheduler_and_one_for_other_models_is_refused(pipeline):
    pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: latents(pipeline, seed=seed), range(4)))
    torch.testing.assert_close(together, [latents(pipeline, seed=seed) for seed in range(4)])
    with pytest.raises(DiscretaError, match="FlowMatchEulerDiscreteScheduler is no scheduler"):
        pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()


def test_embeddings_draw_what_their_text_draws_whether_padded_or_not(pipeline):
    expected = latents(pipeline, negative_prompt=OTHER, guidance_scale=3)
    (wanted, unwanted), (mask, other_mask) = (
        t[:, None] for t in pipeline.text_encoder([PROMPT, OTHER])
    )
    for given in (
        {"prompt_embeds": wanted, "prompt_attention_mask": mask, "negative_prompt": OTHER},
        {"prompt_embeds": wanted[mask][None], "negative_prompt_embeds": unwanted[other_mask][None]},
    ):
        found = latents(pipeline, None, guidance_scale=3, **given)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_image_is_noised_to_its_strength_and_takes_only_the_last_steps(pipeline, scheduled):
    if scheduled:
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    image, seen = picture(0, (12, 8)), []
    hook = pipeline.unet.register_forward_pre_hook(lambda _, given: seen.append(given[:2]))
    options = {"num_inference_steps": 10, "strength": 0.3, "guidance_scale": 1}
    drawn = pipeline([PROMPT, OTHER], image=image, generator=seeded(), **options).images
    hook.remove()
    assert ([i.size for i in drawn], len(seen)) == ([image.size] * 2, 3)
    (x, timestep), pixels = seen[0], torch.tensor(np.array(image)).permute(2, 0, 1) / 127.5 - 1
    alpha, sigma = Ddpm().level(int(timestep))
    noise = torch.randn(x.shape, generator=seeded())
    assert 200 < timestep < 300
    torch.testing.assert_close(x, alpha * pipeline.codec.encode(pixels[None]) + sigma * noise)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": None}, "give a prompt"),
        ({"prompt_embeds": torch.zeros(1, 3, 64)}, "not both"),
        ({"prompt": None, "prompt_embeds": torch.zeros(1, 3, 5)}, r"\[prompts, tokens, 64\]"),
        ({"prompt_attention_mask": torch.ones(1, 8)}, "goes with"),
        ({"strength": 0.5}, "give image too"),
        ({"image": picture(0), "strength": 1.5}, "at most 1"),
        ({"prompt": [PROMPT] * 3, "image": [picture(0)] * 2}, "3 prompts, but 2 images"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(pipeline, options, message):
    with pytest.raises(DiscretaError, match=message):
        pipeline(**{"prompt": PROMPT, **options})


def test_a_lora_reaches_the_layers_that_are_computed_ahead(pipeline):
    before, layer = latents(pipeline), "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v"
    factors = {"A": torch.randn(2, 64), "B": torch.randn(32, 2)}
    pipeline.load_lora_weights({f"{layer}.lora_{k}.weight": v for k, v in factors.items()}, "mine")
    assert (latents(pipeline) - before).abs().max() > 0.01
    pipeline.set_adapters("mine", 0)
    torch.testing.assert_close(latents(pipeline), before)


def test_a_model_opens_by_its_hub_id(aquarius_run, pipeline, upload):
    upload(aquarius_run / "model", "model")
    assert torch.equal(latents(load("someone/model", revision="main")), latents(pipeline))
    assert load_packed("someone/model/unet.safetensors").config == pipeline.unet.config
    with pytest.raises(DiscretaError, match=r"someone/other: no such file .* hub"):
        load("someone/other")


def test_a_file_with_embedded_encoders_needs_no_hub(
    aquarius_run, pipeline, upload, cli, monkeypatch
):
    upload(aquarius_run / "model" / "text_encoder", "words")
    load(aquarius_run, text_encoder="someone/words").save_pretrained("named")
    assert cli("aquarius", "pack", "named", "--out", "whole", "--embed-encoders")[0] == 0
    assert cli("aquarius", "pack", "whole", "--out", "again")[0] == 0
    assert ModelFile.read(Path("named/unet.safetensors")).pipeline["text"]["revision"] == COMMIT
    shutil.rmtree("hub")
    assert torch.equal(latents(load("again")), latents(pipeline))
