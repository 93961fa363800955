"""Each workflow of Aquarius, on a GPU."""

import base64
import importlib.util
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import diffusers
import httpx
import numpy as np
import pytest
import torch
from aquarius import stand_ins
from klein_stand_in import TINY, klein
from PIL import Image
from support import TINY_DDPM, aquarius_config, last_checkpoint, relative_error, seeded

from discreta import DiscretaError, aquarius
from discreta.aquarius import AquariusPipeline
from discreta.aquarius.lowbit.backends import BACKENDS
from discreta.aquarius.run.workflow import fit
from discreta.training.logs import read_rows

pytestmark = pytest.mark.cuda
PROMPT, OTHER = "a photo of a 01", "a photo of a =A1"
QUICK = ["device=cuda", "train.batch_size=4", "train.workers=0", "train.steps=2", "teacher.steps=2"]
RECIPES = {
    "the usual": {},
    "the original's": {
        "optimizer": {"name": "adamw", "lr": 1e-3},
        "model": {"mode": "binary", "head_channels": 0, "gradient_checkpointing": True},
        "train.precision": "fp16",
    },
    "a flow": {"model.family": "dit", "model.layers_per_block": 1, "diffusion.schedule": "flow"},
}


def config(run, data, keys=None):
    on_gpu = {"device": "cuda", "train.precision": "auto"}
    return aquarius_config(run, data, on_gpu).updated(keys or {})


def pixels(pipeline, prompt=PROMPT, seed=0, **options):
    return pipeline(prompt, generator=seeded(seed), output_type="np", **options).images


def distance(*folders):
    """Return the mean difference of two folders' pictures, from 0 to 1."""
    found, expected = (np.stack([*map(Image.open, sorted(Path(f).glob("*.png")))]) for f in folders)
    return np.abs(found / 255 - expected / 255).mean()


def sampled_on_both(command, run, *words):
    """diffusers draws noise in the model's type, and in torch 2.11 a seed's noise depends on it."""
    normal = torch.randn

    def in_float32(*sizes, dtype=None, **options):
        return normal(*sizes, **options).to(dtype or torch.float32)

    for device in ("cuda", "cpu"):
        with patch("torch.randn", in_float32):
            command("aquarius", "sample", run, *words, "--out", device, "--device", device)
    return distance("cuda", "cpu")


@pytest.fixture(scope="module")
def on_cpu(aquarius_run):
    return AquariusPipeline.from_pretrained(aquarius_run, "dense", dtype=torch.float32)


@pytest.mark.parametrize("recipe", RECIPES)
def test_its_first_losses_are_the_cpu_s(classes, recipe):
    on_gpu = config("gpu", classes, RECIPES[recipe] | {"train.steps": 2})
    on_cpu = on_gpu.updated({"output_dir": "cpu", "device": "cpu", "train.precision": "fp32"})
    found, expected = (read_rows(fit(each)[0])[-1] for each in (on_gpu, on_cpu))
    assert found["loss"] == pytest.approx(expected["loss"], rel=0.1)


def test_a_run_resumes_is_evaluated_and_goes_on_on_a_cpu(classes):
    keys = {"optimizer": {"decay_steps": 8, "warmup_steps": 0}, "evaluation.backend": "auto"}
    fit(config("whole", classes, keys))
    fit(config("halves", classes, keys | {"train.steps": 2}))
    run = aquarius.train(config("halves", classes, keys))
    whole, halves = (last_checkpoint(Path(run)).parts["model"] for run in ("whole", "halves"))
    weights = (torch.cat([w.flatten() for w in model.values()]) for model in (whole, halves))
    assert relative_error(*weights) < 0.01
    assert json.loads((run / "report/metrics.json").read_text())["count"] == 6
    fit(config("halves", classes, keys | {"train.steps": 5, "device": "cpu"}))
    assert last_checkpoint(run).step == 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_draws_the_cpu_s_pictures_with_graphs_and_without(
    aquarius_run, on_cpu, replays, backend
):
    if obstacle := BACKENDS[backend].module.obstacle(torch.device("cuda"), torch.bfloat16):
        pytest.skip(obstacle)
    pipeline = AquariusPipeline.from_pretrained(aquarius_run, backend, device="cuda")
    found = pixels(pipeline, guidance_scale=1)
    assert np.abs(found - pixels(on_cpu, guidance_scale=1)).mean() < 0.02
    pipeline.cuda_graphs = False
    assert np.abs(found - pixels(pipeline, guidance_scale=1)).max() < 0.02
    assert len(replays) == 2


def test_a_graph_serves_another_prompt_and_seed_and_no_other_size(aquarius_run, on_cpu, replays):
    pipeline = AquariusPipeline.from_pretrained(aquarius_run, "dense", device="cuda")
    for prompt, options in [(PROMPT, {}), (OTHER, {"seed": 1}), ([OTHER] * 2, {"height": 12})]:
        found = pixels(pipeline, prompt, guidance_scale=1, **options)
        assert np.abs(found - pixels(on_cpu, prompt, guidance_scale=1, **options)).mean() < 0.02
    assert (len(replays), len(set(replays))) == (3 * 2, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"num_inference_steps": 3, "guidance_interval": (400, 800), "negative_prompt": OTHER},
        {"solver": "dpmpp_2m_sde"},
        {"image": Image.new("RGB", (8, 8), "red"), "strength": 0.5},
        {"scheduler": diffusers.EulerAncestralDiscreteScheduler},
        {"scheduler": diffusers.UniPCMultistepScheduler},
    ],
    ids=["guidance", "noise at each step", "redrawing", "Euler", "UniPC"],
)
def test_a_moved_pipeline_draws_the_cpu_s_picture(aquarius_run, options):
    pipeline, options = AquariusPipeline.from_pretrained(aquarius_run, "dense"), dict(options)
    if scheduler := options.pop("scheduler", None):
        pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config)
    expected = pixels(pipeline, **options)
    assert np.abs(pixels(pipeline.to("cuda"), **options) - expected).mean() < 0.03


def test_a_generator_on_the_gpu_repeats_its_picture(aquarius_run):
    pipeline = AquariusPipeline.from_pretrained(aquarius_run, "dense", device="cuda")
    generators = [torch.Generator("cuda").manual_seed(seed) for seed in (1, 1, 2)]
    first, same, other = pipeline([PROMPT] * 3, generator=generators, output_type="np").images
    assert np.abs(first - same).max() < 0.02 < np.abs(first - other).max()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu_draws_at_two_bits(aquarius_run, on_cpu):
    pipeline = AquariusPipeline.from_pretrained(aquarius_run, "unpack", device="cuda:1")
    assert np.abs(pixels(pipeline) - pixels(on_cpu)).mean() < 0.03


def test_a_student_is_distilled_and_sampled(aquarius_run, command):
    command("aquarius", "distill", aquarius_run, "--out", "student", "--steps", 1, *QUICK)
    assert sampled_on_both(command, "student", PROMPT) < 0.03


def ddpm():
    return diffusers.DDPMPipeline(diffusers.UNet2DModel(**TINY_DDPM), diffusers.DDPMScheduler())


def test_a_pretrained_model_is_converted_and_sampled(command):
    ddpm().save_pretrained("source")
    keys = ["conversion.samples=8", "conversion.calibration=8", "sampling.steps=2"]
    printed, _ = command("aquarius", "convert", "source", "--out", "run", *QUICK, *keys)
    assert "PSNR against the teacher" in printed
    assert sampled_on_both(command, "run") < 0.05


def test_a_transformer_is_converted_from_its_recorded_calls(command):
    stand_ins.flux().save_pretrained("source")
    Path("prompts.txt").write_text("a cat\nthe sea")
    keys = ["conversion.samples=4", "conversion.calibration=4", "data.image_size=16"]
    keys += ["--prompts", "prompts.txt", "evaluation.count=2"]
    command("aquarius", "convert", "source", "--out", "run", *QUICK, *keys)
    assert last_checkpoint(Path("run")).step == 2
    assert sampled_on_both(command, "run", "a dog", "--steps", 2) < 0.05


@pytest.fixture
def imported(command):
    source = klein(TINY)
    for name, layer in source.transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and "block" in name:
            layer.weight.data = aquarius.quantize(layer.weight.data).dequantize()
    source.save_pretrained("source")
    command("aquarius", "import", "source", "--out", "packed")
    return "packed"


def test_an_imported_pipeline_is_sampled(command, imported):
    options = ["--steps", 1, "--height", 16, "--width", 16]
    assert sampled_on_both(command, imported, "a tree", *options) < 0.05


def test_an_imported_pipeline_is_offloaded_by_models_and_not_by_layers(imported):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(imported)
    options = {"prompt": "a tree", "num_inference_steps": 1, "height": 16, "width": 16}
    expected = pipeline(**options, generator=seeded(0), output_type="np").images
    pipeline.enable_model_cpu_offload(device="cuda")
    found = pipeline(**options, generator=seeded(0), output_type="np").images
    assert np.abs(found - expected).mean() < 0.01
    assert pipeline.transformer.device.type == "cpu"
    with pytest.raises(DiscretaError, match="offloaded layer by layer"):
        pipeline.enable_sequential_cpu_offload(device="cuda")


def test_the_server_draws_in_its_threads_what_a_cpu_draws(aquarius_run, on_cpu):
    if not importlib.util.find_spec("gradio"):
        pytest.skip("needs gradio")
    command = [sys.executable, "-m", "discreta", "aquarius", "serve", aquarius_run, "--port", "0"]
    fields = [1, PROMPT, "", 2, 1, "0", 8, 8, 1]  # the press's number, and then the form
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline().decode())[0]
            with httpx.Client(base_url=address, trust_env=False, timeout=120) as client:
                event = client.post("/gradio_api/call/draw", json={"data": fields}).json()
                answer = client.get(f"/gradio_api/call/draw/{event['event_id']}").text
        finally:
            server.kill()
    assert "backend on cuda" in answer
    png = io.BytesIO(base64.b64decode(re.search(r"base64,([\w+/=]+)", answer)[1]))
    assert (
        np.abs(np.asarray(Image.open(png)) / 255 - pixels(on_cpu, guidance_scale=1)).mean() < 0.02
    )
