import json
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from support import DEVICES, flip_bit, seeded

from discreta import DiscretaError
from discreta.aquarius import AquariusPipeline, Config
from discreta.aquarius.diffusion.samplers import SAMPLERS, Sampler
from discreta.aquarius.serving.records import recorded_png
from discreta.aquarius.storage.model_file import ModelFile

PROMPT, OTHER = "a photo of a 01", "a photo of a =A1"


def load(path, **options):
    return AquariusPipeline.from_pretrained(path, "dense", dtype=torch.float32, **options)


def pixels(pipeline, prompt=PROMPT, seed=0, **options):
    return pipeline(prompt, generator=seeded(seed), output_type="np", **options).images


@pytest.fixture(scope="module")
def pipeline(aquarius_run):
    return load(aquarius_run)


def test_it_behaves_as_a_diffusers_pipeline(pipeline):
    images = pipeline([PROMPT, OTHER], height=12, width=6, num_images_per_prompt=2).images
    assert isinstance(pipeline, DiffusionPipeline)
    assert [(image.mode, image.size) for image in images] == [("RGB", (6, 12))] * 4
    assert np.array_equal(pixels(pipeline), pixels(pipeline))
    assert not np.array_equal(pixels(pipeline), pixels(pipeline, seed=1))
    both = pipeline([OTHER, PROMPT], generator=[seeded(1), seeded(0)], output_type="np").images
    assert both[1] == pytest.approx(pixels(pipeline)[0], abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_two_threads_each_get_the_picture_that_they_would_get_alone(aquarius_run, device):
    pipeline, jobs = load(aquarius_run, device=device), [(PROMPT, 0), (OTHER, 1)]
    if device == "cpu":  # with a hook nothing is computed ahead, which changes the last bits
        pipeline.unet.mid_block.register_forward_hook(lambda *_: None)
    alone = [pixels(pipeline, *job) for job in jobs]
    pipeline.release_text_encoder()
    meeting = threading.Barrier(2, timeout=60)

    def meet(*_):
        meeting.wait()

    if device == "cpu":  # both are then inside the UNet at once; a graph would skip the hook
        pipeline.unet.mid_block.register_forward_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        together = pool.map(lambda job: pixels(pipeline, *job, callback_on_step_end=meet), jobs)
    for found, expected in zip(together, alone, strict=True):
        assert found == pytest.approx(expected, abs=0 if device == "cpu" else 1e-3)


def test_a_sampler_that_is_named_in_one_line_is_at_the_user_s_disposal(
    aquarius_run, cli, monkeypatch
):
    monkeypatch.setitem(SAMPLERS, "white", Sampler(lambda denoise, x, *_: 0 * x + 1))
    assert cli("aquarius", "sample", aquarius_run, "a", "--solver", "white")[0] == 0
    assert (np.asarray(Image.open("samples/000-a.png")) == 255).all()
    assert Config(sampling={"solver": "white"}).sampling.solver == "white"
    assert "choose ddim" in cli("aquarius", "sample", aquarius_run, "a", "--solver", "x")[2]


def test_guidance_extrapolates_from_the_negative_prompt(pipeline):
    def once(prompt, scale, **options):
        options |= {"guidance_scale": scale, "output_type": "latent", "num_inference_steps": 1}
        options["guidance_interval"] = (0, 999)
        return pipeline(prompt, generator=seeded(), **options).images

    for negative in (None, OTHER):
        wanted, unwanted = once(PROMPT, 1), once(negative or "", 1)
        found = once(PROMPT, 4, negative_prompt=negative)
        torch.testing.assert_close(found, unwanted + 4 * (wanted - unwanted), rtol=0, atol=1e-4)


def test_outside_its_interval_guidance_is_off_and_the_network_sees_each_image_once(aquarius_run):
    pipeline, batches, states = load(aquarius_run), [], []
    pipeline.unet.conv_in.register_forward_hook(lambda _, __, out: batches.append(len(out)))

    def latents(**options):
        batches.clear()
        states.clear()
        options["callback_on_step_end"] = lambda *seen: states.append(seen[-1]["latents"])
        pixels(pipeline, [PROMPT] * 3, solver="dpmpp_2m", num_inference_steps=4, **options)
        return list(states)

    unguided, guided = latents(guidance_scale=1), latents(guidance_interval=(0, 999))
    middle = latents(guidance_interval=(499, 749))  # of the timesteps 999, 749, 499 and 249
    assert batches == [3, 6, 6, 3]
    assert [torch.equal(*pair) for pair in zip(middle, unguided, strict=True)] == [1, 0, 0, 0]
    early = latents(guidance_interval=(700, 999))
    assert [torch.equal(*pair) for pair in zip(early, guided, strict=True)] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guidance_interval": (1, 2)}, "no step is guided"),
        ({"guidance_interval": (0, 500), "guidance_scale": 1}, "interval has no effect"),
    ],
)
def test_an_interval_that_guides_nothing_is_not_taken_in_silence(pipeline, options, message):
    with pytest.warns(UserWarning, match=message):
        found = pixels(pipeline, **options)
    assert np.array_equal(found, pixels(pipeline, guidance_scale=1))


def test_a_stochastic_image_depends_on_its_own_generator_alone(pipeline):
    options = {"solver": "dpmpp_2m_sde", "num_inference_steps": 3, "output_type": "latent"}
    start, before = torch.randn(1, 12, 4, 4), torch.get_rng_state()

    def drawn(*seeds):
        generators, latents = [seeded(seed) for seed in seeds], start.repeat(len(seeds), 1, 1, 1)
        return pipeline([PROMPT] * len(seeds), generator=generators, latents=latents, **options)

    other, own = drawn(1, 0).images
    torch.testing.assert_close(own, drawn(0).images[0], rtol=0, atol=1e-4)
    assert not torch.allclose(own, other, atol=1e-3)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("solver", list(SAMPLERS))
def test_the_callback_sees_each_step_and_may_replace_the_latents(pipeline, solver):
    seen = []

    def callback(_, step, timestep, values):
        seen.append((step, timestep))
        return {"latents": 0 * values["latents"]}

    options = {"solver": solver, "num_inference_steps": 3, "callback_on_step_end": callback}
    assert (pixels(pipeline, **options) == 0.5).all()
    assert seen == list(enumerate([999, 500, 0] if solver == "ddim" else [999, 666, 332]))


def test_a_released_text_encoder_is_not_needed_and_comes_back(pipeline):
    expected, encoded = pixels(pipeline), pipeline.encode_prompt(PROMPT)
    pipeline.release_text_encoder()
    assert np.array_equal(pixels(pipeline, encoded), expected)
    assert pipeline.text_encoder._model is None
    assert np.array_equal(pixels(pipeline), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"height": 7},
        {"num_inference_steps": 0},
        {"guidance_scale": -1},
        *({"guidance_interval": bad} for bad in [(9, 1), (0, 1000), (0.2, 0.8), 5, (1, 2, 3)]),
    ],
)
def test_impossible_requests_are_refused(pipeline, options):
    with pytest.raises(DiscretaError, match="must be"):
        pipeline(PROMPT, **options)


def test_a_guidance_scale_under_1_is_not_taken_for_1_in_silence(pipeline):
    with pytest.warns(UserWarning, match="scale of 0 acts as 1"):
        found = pixels(pipeline, guidance_scale=0)
    assert np.array_equal(found, pixels(pipeline, guidance_scale=1))


@pytest.mark.parametrize("words", [["caf\udce9"], ["a", "--negative-prompt", "caf\udce9"]])
def test_a_prompt_that_is_not_utf_8_exits_2(aquarius_run, cli, words):
    status, _, error = cli("aquarius", "sample", aquarius_run, *words)
    assert status == 2
    assert "not UTF-8" in error


def test_saved_folders_and_packed_files_stand_alone(aquarius_run, pipeline, cli):
    shutil.copytree(aquarius_run, "run")
    load("run").save_pretrained("folder")
    assert cli("aquarius", "pack", "run", "--out", "file")[0] == 0
    assert (
        cli("aquarius", "pack", "run/checkpoints/step-00000015.safetensors", "--out", "early")[0]
        == 0
    )
    shutil.rmtree("run")
    load("file").save_pretrained("again")
    for path in ("folder", "file", "again"):
        assert np.array_equal(pixels(load(path)), pixels(pipeline))
    assert ModelFile.read(Path("early")).training["step"] == 15
    assert not np.array_equal(pixels(load("early")), pixels(pipeline))


def test_pack_overwrites_nothing_but_a_packed_file(aquarius_run, cli):
    Path("notes").write_text("mine")
    assert cli("aquarius", "pack", aquarius_run, "--out", "notes")[0] == 2
    assert Path("notes").read_text() == "mine"


@pytest.mark.parametrize("file", ["unet.safetensors", "text_encoder/model.safetensors"])
def test_a_flipped_bit_in_a_model_folder_exits_2(aquarius_run, cli, file):
    flip_bit(Path(shutil.copytree(aquarius_run / "model", "model"), file))
    status, _, error = cli("aquarius", "sample", "model", PROMPT)
    assert status == 2
    assert "damaged" in error
    assert Path(file).parts[0] in error


@pytest.mark.parametrize("device", DEVICES)
def test_sample_writes_one_png_a_prompt_inside_its_folder_and_overwrites_none(
    aquarius_run, cli, device
):
    arguments = [
        "aquarius",
        "sample",
        aquarius_run,
        "../../x",
        "--out",
        "out",
        PROMPT,
        "--device",
        device,
    ]
    for _ in range(2):
        assert "backend: " in cli(*arguments)[2]
    names = sorted(str(path) for path in Path().rglob("*.png"))
    assert names == [
        f"out/00{n}.png" for n in ("0-x", "1-a-photo-of-a-01", "1-x", "2-a-photo-of-a-01")
    ]
    assert np.array_equal(Image.open(names[0]), Image.open(names[2]))


def test_a_name_that_another_command_takes_meanwhile_is_left_to_it(aquarius_run, cli, monkeypatch):
    def recorded_while_another_writes(*arguments, **options):
        Path("samples").mkdir(exist_ok=True)
        Path(f"samples/{len(list(Path().glob('samples/*.png'))):03d}-a.png").write_bytes(b"theirs")
        return recorded_png(*arguments, **options)

    monkeypatch.setattr("discreta.aquarius.commands.recorded_png", recorded_while_another_writes)
    assert cli("aquarius", "sample", aquarius_run, "a", "--count", 3)[0] == 0
    contents = [path.read_bytes() for path in Path().glob("samples/*.png")]
    assert (len(contents), contents.count(b"theirs"), len(set(contents))) == (6, 3, 4)


def test_a_million_pictures_begin_in_the_memory_of_a_few(aquarius_run, cli, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("discreta.aquarius.commands.recorded_png", interrupt)
    peaks = []
    for count in (100, 10**6):
        tracemalloc.start()
        assert cli("aquarius", "sample", aquarius_run, "a", "--count", count)[0] == 130
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 10**6


@pytest.mark.parametrize("flags", [["--seed", 2**32 + 7], ["--seed", 2**32 - 1, "--count", 2]])
def test_a_seed_that_would_repeat_a_smaller_one_s_picture_exits_2(aquarius_run, cli, flags):
    status, _, error = cli("aquarius", "sample", aquarius_run, "a", *flags)
    assert (status, Path("samples").exists()) == (2, False)
    assert str(2**32 - 1) in error


@pytest.mark.parametrize("device", DEVICES)
def test_eval_prints_one_json_object(aquarius_run, cli, device):
    arguments = [aquarius_run, "--json", "--count", 9, "--out", "report", "--device", device]
    metrics = json.loads(cli("aquarius", "eval", *arguments)[1])
    assert (metrics["count"], metrics["judge_accuracy"], metrics["split"]) == (9, 1, "validation")
    assert 0 <= metrics["prompt_agreement"] <= 1
    assert Path("report/report.html").read_text().count('src="data:image/png') == 2 + 3
