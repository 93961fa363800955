import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from full_size import clip_text_parts
from PIL import Image
from support import (
    TINY_DDPM,
    TINY_UNET,
    aquarius_config,
    flip_bit,
    last_checkpoint,
    picture,
    relative_error,
    seeded,
)

from discreta import DiscretaError, aquarius
from discreta.aquarius import AquariusPipeline
from discreta.aquarius.config import Config
from discreta.aquarius.conversion.drawing import TeacherSampler
from discreta.aquarius.conversion.fragile import fragile_layers
from discreta.aquarius.diffusion.ddpm import Ddpm
from discreta.aquarius.lowbit.layers import weight_layers
from discreta.aquarius.run.workflow import fit
from discreta.aquarius.serving.painters import open_painter
from discreta.aquarius.serving.studio import Studio
from discreta.aquarius.storage.pretrained import diffusion_of, fits_aquarius
from discreta.aquarius.storage.stock import StockPipeline
from discreta.files import read_json
from discreta.training.world import World

QUICK = ["device=cpu", "conversion.calibration=16", "sampling.steps=2", "teacher.steps=2"]
QUICK += ["train.precision=fp32", "train.workers=0", "evaluation.backend=dense"]
QUICK += ["evaluation.count=3"]
DRAWN = [*QUICK, "conversion.samples=8"]
UNTRAINED = [*DRAWN, "conversion.calibration=0", "train.steps=0"]


def ddpm(folder, scheduler=None, **unet):
    torch.manual_seed(0)
    scheduler = diffusers.DDPMScheduler(**scheduler or {})
    diffusers.DDPMPipeline(diffusers.UNet2DModel(**TINY_DDPM | unet), scheduler).save_pretrained(
        folder
    )
    return folder


def stable_diffusion(folder, prediction, **unet):
    torch.manual_seed(0)
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    pipeline = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        *clip_text_parts(32, 12),
        diffusers.UNet2DConditionModel(8, **TINY_UNET, **blocks, **unet),
        diffusers.PNDMScheduler(**betas, prediction_type=prediction, steps_offset=1),
        None,
        None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(folder)
    return pipeline


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ddpm(tmp_path_factory.mktemp("ddpm"))


def error_against(teacher, path):
    x = torch.randn(8, 3, 8, 8, generator=seeded(5))
    return relative_error(
        aquarius.load_packed(path, "dense")(x, 500).sample, teacher(x, 500).sample
    )


def test_each_stage_comes_nearer_the_teacher_and_the_result_is_a_run_like_any_other(source, cli):
    def convert(out, *keys):
        status, printed, error = cli("aquarius", "convert", source, "--out", out, *keys)
        assert status == 0, error
        return printed

    schedule = ["optimizer.decay_steps=10", "optimizer.warmup_steps=0"]
    convert("plain", *UNTRAINED)
    assert "rounded, and not trained" in convert("run", *DRAWN, "train.steps=0")
    shutil.copytree("run", "whole")
    assert "PSNR against the teacher" in convert("whole", *DRAWN, *schedule, "train.steps=10")
    teacher = diffusers.UNet2DModel.from_pretrained(source, subfolder="unet")
    checkpoint = "whole/checkpoints/step-00000010.safetensors"
    assert cli("aquarius", "pack", checkpoint, "--out", "student")[0] == 0
    errors = [error_against(teacher, path) for path in ("plain", "run", "student")]
    assert errors[2] < errors[1] < 0.9 * errors[0]

    convert("run", *QUICK, *schedule, "train.steps=4")
    convert("run", "train.steps=10")
    whole, halves = (last_checkpoint(Path(run)).parts["model"] for run in ("whole", "run"))
    assert all(torch.equal(whole[key], halves[key]) for key in whole)
    assert read_json(Path("run/report/metrics.json")).keys() >= {"teacher_seconds", "student_psnr"}
    for words, message in [(["seed=1"], "seed was 0"), (["train.steps=0"], "has trained")]:
        assert message in cli("aquarius", "convert", source, "--out", "run", *words)[2]

    assert cli("aquarius", "pack", "run", "--out", "packed")[0] == 0
    assert error_against(teacher, "packed") == error_against(teacher, "whole")
    assert len(cli("aquarius", "sample", "packed", "--count", 3)[1].split()) == 3
    assert "takes no prompt" in cli("aquarius", "sample", "packed", "a cat")[2]
    with pytest.raises(DiscretaError, match="nothing to guide"):
        AquariusPipeline.from_pretrained("packed")(guidance_scale=2)
    studio = Studio(open_painter("packed", "auto", "cpu"))
    assert len(set(studio.draw(studio.accept(studio.first_form), lambda *_: None))) == 4
    words = ["--steps", 1, "train.steps=2", "train.batch_size=2", "teacher.steps=2"]
    assert cli("aquarius", "distill", "run", "--out", "quick", *words)[0] == 0


def test_a_training_that_does_harm_leaves_the_rounded_model_for_every_command(source, cli):
    keys = [*QUICK, "optimizer.lr=0.03", "optimizer.warmup_steps=0"]
    words = ["aquarius", "convert", source, "--out", "run", *keys]
    assert "rounded, and not trained" in cli(*words, "train.steps=2")[1]
    metrics = read_json(Path("run/report/metrics.json"))
    assert metrics["student_psnr"] < metrics["rounded_psnr"] - 3
    assert f"at {metrics['rounded_psnr']:.1f} dB from" in metrics["verdict"]
    teacher = diffusers.UNet2DModel.from_pretrained(source, subfolder="unet")
    rounded = error_against(teacher, "run/teacher/rounded.safetensors")
    assert cli("aquarius", "pack", "run", "--out", "packed")[0] == 0
    assert error_against(teacher, "run") == error_against(teacher, "packed") == rounded
    checkpoint = "run/checkpoints/step-00000002.safetensors"
    assert cli("aquarius", "pack", checkpoint, "--out", "student")[0] == 0
    assert error_against(teacher, "student") > rounded
    assert "at step 2" in cli(*words, "train.steps=3")[2]


@pytest.mark.parametrize(
    ("prediction", "unet"),
    [
        ("epsilon", {}),
        ("v_prediction", {"attention_head_dim": (2, 4), "use_linear_projection": True}),
    ],
    ids=["1.x", "2.x"],
)
def test_stable_diffusion_s_copy_draws_what_its_own_pipeline_does(prediction, unet, cli):
    stock = stable_diffusion("source", prediction, **unet)
    if unet:  # as the hub has many, in 16 bits alone
        shutil.rmtree("source")
        stock.to(torch.float16).save_pretrained("source", variant="fp16")
        stock.to(torch.float32)
    Path("prompts.txt").write_text("a cat\r\n\r\n  a  café\r\n", encoding="utf-8-sig")
    words = ["aquarius", "convert", "source", "--out", "run", *DRAWN, "train.steps=1"]
    words += ["conversion.calibration=0", "train.steps=0"] if unet else []
    assert "give --prompts" in cli(*words)[2]
    assert cli(*words, "--prompts", "prompts.txt")[0] == 0
    captions = {file.read_text() for file in Path("run/teacher/pictures").glob("*.txt")}
    assert captions == {"a cat", "a café"}

    ours = AquariusPipeline.from_pretrained("run/teacher", dtype=torch.float32)
    options = {"num_inference_steps": 4, "output_type": "pt", "latents": torch.randn(1, 4, 8, 8)}
    stock.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        stock.scheduler.config, timestep_spacing="trailing"
    )
    expected = stock("a cat", **options).images
    assert relative_error(ours("a cat", **options).images, expected) < 0.005
    assert relative_error(ours("a dog", **options).images, expected) > 0.02
    stock.unet = aquarius.load_packed("run/model/unet.safetensors", "native")
    student = AquariusPipeline.from_pretrained("run", "native")
    found = student("a cat", guidance_scale=7.5, **options).images
    assert relative_error(found, stock("a cat", **options).images) < 0.05


def test_stable_diffusion_keeps_its_safety_checker(cli):
    stock = stable_diffusion("source", "epsilon")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = {**sizes, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision))
    checker.concept_embeds_weights.fill_(-2)  # which flags every picture
    processor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    stock.register_modules(safety_checker=checker, feature_extractor=processor)
    stock.save_pretrained("source")
    Path("prompts.txt").write_text("a cat")
    words = ["--out", "run", "--prompts", "prompts.txt", *UNTRAINED, "train.steps=1"]
    assert cli("aquarius", "convert", "source", *words)[0] == 0
    assert np.any(Image.open("run/teacher/pictures/0000000.png"))
    assert cli("aquarius", "pack", "run", "--out", "packed")[0] == 0
    for path in ("run", "packed"):
        pipeline = AquariusPipeline.from_pretrained(path)
        assert not np.any(pipeline("a cat").images[0])
    pipeline.safety_checker = None
    assert np.any(pipeline("a cat").images[0])

    stock.scheduler = diffusers.LCMScheduler()  # with which it stays its own pipeline
    stock.save_pretrained("source")
    words = ["--prompts", "prompts.txt", "device=cpu", "teacher.steps=2", "evaluation.count=2"]
    words += ["conversion.samples=2", "conversion.calibration=0", "train.steps=0"]
    words += ["model.gradient_checkpointing=true"]
    assert cli("aquarius", "convert", "source", "--out", "own", *words)[0] == 0
    assert np.any(Image.open("own/teacher/pictures/0000000.png"))
    pipeline = diffusers.DiffusionPipeline.from_pretrained("own/model")
    assert pipeline("a cat", num_inference_steps=1).nsfw_content_detected == [True]


def test_a_grey_model_on_a_folder_of_bare_pictures_keeps_layers_within_its_size(cli):
    ddpm("source", {"beta_end": 0.01, "clip_sample": False}, in_channels=1, out_channels=1)
    Path("photos").mkdir()
    for number in range(6):
        picture(number).save(f"photos/{number}.png")
    words = ["aquarius", "convert", "source", "--out", "run", *QUICK, "data.path=photos"]
    assert "this model needs" in cli(*words, "conversion.max_mb=0.1")[2]
    assert cli(*words, "conversion.max_mb=0.6", "train.steps=0")[0] == 0
    picture(9).save("photos/0.png")
    assert "has changed since it began" in cli(*words, "train.steps=0")[2]
    picture(0).save("photos/0.png")
    assert cli(*words, "train.steps=1")[0] == 0
    assert 0.55e6 < Path("run/model/unet.safetensors").stat().st_size <= 0.6e6

    stock = diffusers.DDIMPipeline.from_pretrained("source")
    stock.scheduler = diffusers.DDIMScheduler.from_config(stock.scheduler.config)
    ours = AquariusPipeline.from_pretrained("run/teacher", dtype=torch.float32)
    ours.scheduler = diffusers.DDIMScheduler.from_config(
        ours.scheduler.config, timestep_spacing="leading"
    )
    found, expected = (
        pipeline(num_inference_steps=3, generator=seeded(), output_type="np").images
        for pipeline in (ours, stock)
    )
    assert np.abs(found - expected).max() < 0.02


def test_the_teacher_s_pictures_are_not_those_of_the_seeds_that_users_try(source, cli):
    drawn = []
    for seed in (0, 1):
        words = ["--out", seed, *DRAWN, "conversion.calibration=0", "train.steps=0", f"seed={seed}"]
        assert cli("aquarius", "convert", source, *words)[0] == 0
        drawn += [Image.open(file) for file in Path(f"{seed}/teacher/pictures").glob("*.png")]
    teacher = AquariusPipeline.from_pretrained("0/teacher")
    tried = [teacher(num_inference_steps=2, generator=seeded(i)).images[0] for i in range(4)]
    assert torch.pdist(torch.tensor(np.array(drawn + tried, float)).flatten(1)).min() > 500


def test_a_layer_that_magnifies_its_rounding_stays_in_16_bits(source, cli):
    stock = diffusers.DDPMPipeline.from_pretrained(source, low_cpu_mem_usage=False)
    unet, name = stock.unet.requires_grad_(False), "up_blocks.1.resnets.1.conv_shortcut"
    # Two large channels that cancel, through weights that no codes can match.
    unet.conv_in.weight[:2], unet.conv_in.bias[:2] = 0, torch.tensor([10.0, 30.0])
    unet.get_submodule(name).weight[:, 32:34, 0, 0] = torch.tensor([3.0, -1.0])
    stock.save_pretrained("fragile")
    weight = unet.get_submodule(name).weight.clone()
    keys = [*DRAWN, "conversion.calibration=0", "train.steps=0"]
    unet.get_submodule(name).weight[:] *= 1e-3
    stock.save_pretrained("usual")
    assert name not in cli("aquarius", "convert", "usual", "--out", "whole", *keys)[2]
    assert f"16 bits: {name}" in cli("aquarius", "convert", "fragile", "--out", "run", *keys)[2]
    found = aquarius.load_packed("run", "dense").get_submodule(name).weight
    assert torch.equal(found.half(), weight.half())


def test_a_trial_decides_among_the_layers_that_plain_rounding_harms_most():
    harms = {"easy": 90, "hard": 9, "large": 900} | dict.fromkeys("abcde", 20)
    costs = {"easy": 1, "hard": 1, "large": 50} | dict.fromkeys("abcde", 20)

    def trial(names):
        assert names == ["easy", "hard"]
        return {"easy": 0.1, "hard": 8}

    assert fragile_layers(harms, costs, 1, False, None) == ["easy"]
    assert fragile_layers(harms, costs, 30, False, trial) == ["hard"]
    assert fragile_layers(harms, costs, 30, True, trial) == ["hard", "a"]


def test_a_time_budget_sets_the_calibration_and_an_older_conversion_keeps_its_settings(source, cli):
    words = ["aquarius", "convert", source, "--out", "run"]
    assert cli(*words, *UNTRAINED)[0] == 0
    stored = read_json(path := Path("run/conversion.json"))
    assert stored["settings"]["conversion"].pop("magnification") > 0
    path.write_text(json.dumps(stored | {"version": 1}))
    assert "magnification was 0" in cli(*words, "conversion.magnification=12")[2]

    def calibration(pictures, *keys):
        sampler = TeacherSampler(None, [""], Config.load(None, keys), path, World("cpu"), False)
        return sampler.calibration(pictures)

    timed = [calibration(pictures, "train.minutes=9") for pictures in (8, 40, 80, 1024)]
    assert timed[0] == calibration(1024) == 128 < timed[1] == timed[2] / 2 < timed[3] <= 1024
    assert calibration(80, "train.minutes=9", "conversion.calibration=7") == 7


def test_a_float_model_of_ours_converts_on_two_ranks(classes):
    fit(aquarius_config("float", classes, {"model.mode": "float"}))
    Path("prompts.txt").write_text("a photo of a 01")
    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    words = ["convert", "float", "--out", "run", "--prompts", "prompts.txt", *QUICK]
    words += ["conversion.samples=40", "train.steps=2"]
    command = [
        sys.executable,
        "-m",
        *launcher,
        "--nproc-per-node",
        "2",
        "-m",
        "discreta",
        "aquarius",
    ]
    subprocess.run(
        [*command, *words], env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True, timeout=150
    )
    assert len(list(Path("run/teacher/pictures").glob("*.png"))) == 40
    assert aquarius.load_packed("run").file.mode == "ternary"
    assert last_checkpoint(Path("run")).step == 2


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("unet/config.json", {"out_channels": 6}),
        ("unet/config.json", {"num_class_embeds": 10}),
        ("unet/config.json", {"sample_size": [8, 16]}),
        ("scheduler/scheduler_config.json", {"beta_schedule": "sigmoid"}),
        ("scheduler/scheduler_config.json", {"num_train_timesteps": 50}),
    ],
)
def test_a_pipeline_that_ours_cannot_reproduce_stays_its_own(source, file, change):
    shutil.copytree(source, "source", ignore=shutil.ignore_patterns("*tensors"))
    assert fits_aquarius(StockPipeline.find("source"))
    Path("source", file).write_text(json.dumps(read_json(source / file) | change))
    assert not fits_aquarius(StockPipeline.find("source"))


def test_what_convert_would_ignore_or_overwrite_is_refused(source, aquarius_run, cli):
    Path("mine").mkdir()
    Path("mine/prompts.txt").write_text("a cat")
    for words, message in [
        ([source, "--out", "mine"], "exists already"),
        ([source, "--out", "run", "--prompts", "mine/prompts.txt"], "takes no --prompts"),
        ([source, "--out", "run", "diffusion.prediction=v"], "sets diffusion.prediction itself"),
        ([source, "--out", "run", "data.path=mine", "conversion.samples=9"], "have no use"),
        ([source / "unet", "--out", "run"], "a whole pipeline"),
        ([aquarius_run, "--out", "run"], "is ternary already"),
    ]:
        status, _, error = cli("aquarius", "convert", *words)
        assert (status, message in error, Path("run").exists()) == (2, True, False)
    assert "aquarius convert" in cli("aquarius", "pack", source, "--out", "packed")[2]


def test_a_source_that_is_ternary_already_is_kept_exactly_from_its_fp16_variant(source, cli):
    stock = diffusers.DDPMPipeline.from_pretrained(source, low_cpu_mem_usage=False)
    layers = {n: m for n, m in weight_layers(stock.unet).items() if "blocks" in n or "mid" in n}
    for layer in layers.values():
        layer.weight.data = aquarius.quantize(layer.weight, group_size=32).dequantize()
    stock.to(torch.float16).save_pretrained("my source", variant="fp16")
    status, _, error = cli("aquarius", "convert", "my source", "--out", "run", *DRAWN)
    assert (status, "nothing trains" in error) == (0, True), error
    assert cli("aquarius", "pack", "run/teacher", "--mode", "ternary", "--out", "packed")[0] == 0
    for path in ("run", "packed"):
        unet = aquarius.load_packed(path, "dense")
        for name, layer in layers.items():
            assert torch.equal(unet.get_submodule(name).weight.half(), layer.weight), name
    for file in Path("run").rglob("*.safetensors"):
        assert str(Path.cwd()).encode() not in file.read_bytes(), file
    assert "convert 'my source' --out" in cli("aquarius", "pack", "my source", "--out", "x")[2]


def test_a_second_run_keeps_the_user_s_files_and_refuses_a_changed_source(cli):
    words = ["aquarius", "convert", ddpm("source"), "--out", "run"]
    assert cli(*words, *UNTRAINED)[0] == 0
    notes = [Path("run/model/README.md"), Path("run/report/notes.txt"), Path("source/README.md")]
    for note in notes:
        note.write_text("mine")
    status, _, error = cli(*words, *QUICK[:1], *QUICK[2:], "train.steps=1")
    assert status == 0, error
    assert [note.read_text() for note in notes] == ["mine"] * 3
    flip_bit(Path("source/unet/diffusion_pytorch_model.safetensors"))
    status, _, error = cli(*words, "train.steps=1")
    assert (status, "has changed since it began" in error) == (2, True)


def with_scheduler(source, name, config, pipeline="DDPMPipeline"):
    shutil.copytree(source, "source", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*tensors"))
    index = read_json(source / "model_index.json")
    index |= {"_class_name": pipeline, "scheduler": ["diffusers", name]}
    Path("source/model_index.json").write_text(json.dumps(index))
    Path("source/scheduler/scheduler_config.json").write_text(json.dumps(config))
    return diffusion_of(StockPipeline.find("source"))


@pytest.mark.filterwarnings("ignore:__array")  # diffusers' constructors give tensors to numpy
def test_each_scheduler_of_diffusers_is_reproduced_with_its_own_defaults_or_left_alone(source):
    taken = set()
    for name in (name for name in dir(diffusers) if name.endswith("Scheduler")):
        if not (keys := with_scheduler(source, name, {})):
            continue
        process = Ddpm(**keys)
        theirs = getattr(diffusers, name)()
        torch.testing.assert_close(
            process.powers()[0].float(), theirs.alphas_cumprod, rtol=1e-4, atol=0
        )
        assert process.clip == theirs.config.get("clip_sample", False)
        taken.add(name.removesuffix("Scheduler"))
    assert taken >= {"DDPM", "DDIM", "PNDM", "EulerDiscrete", "HeunDiscrete", "UniPCMultistep"}
    assert taken.isdisjoint({"LCM", "EDMEuler", "FlowMatchEulerDiscrete", "ScoreSdeVe"})


def test_clipping_is_that_of_the_scheduler_that_the_pipeline_runs(source):
    assert not with_scheduler(source, "EulerDiscreteScheduler", {"clip_sample": True})["clip"]
    assert not with_scheduler(source, "DDPMScheduler", {}, "PNDMPipeline")["clip"]
    assert with_scheduler(source, "PNDMScheduler", {}, "DDIMPipeline")["clip"]
