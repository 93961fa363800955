"""`sample` and the page, on imported pipelines of diffusers' own classes."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from aquarius import stand_ins
from aquarius.low_bit_stand_ins import ddpm, made_low_bit
from klein_stand_in import TINY, klein
from PIL import Image
from safetensors.torch import save_file
from support import seeded

from discreta import aquarius
from discreta.aquarius.serving.gallery import StopDrawing, galleries
from discreta.aquarius.serving.painters import open_painter
from discreta.aquarius.serving.studio import Studio
from discreta.errors import DiscretaError

SIZE = "--height", 16, "--width", 16


def imported(pipeline, folder):
    made_low_bit(pipeline).save_pretrained(folder / "source")
    return aquarius.import_pipeline(folder / "source", folder / "packed")


@pytest.fixture(scope="module")
def bonsai(tmp_path_factory):
    return imported(klein(TINY), tmp_path_factory.mktemp("bonsai"))


@pytest.fixture(scope="module")
def painter(bonsai):
    return open_painter(bonsai, "auto", "cpu")


def test_a_png_holds_the_keywords_with_which_diffusers_draws_it_again(bonsai, cli):
    """The LoRA has the names of FLUX.2's makers, which only the pipeline's own method knows."""
    layer = "diffusion_model.single_blocks.0.linear2"
    factors = {"lora_A.weight": torch.randn(2, 256), "lora_B.weight": torch.randn(128, 2)}
    save_file({f"{layer}.{key}": value for key, value in factors.items()}, "style.safetensors")
    lora = "--lora", "style.safetensors:0.5"
    status, path, _ = cli("aquarius", "sample", bonsai, "a", *SIZE, "--seed", 3, *lora)
    record = json.loads(Image.open(path.strip()).text["discreta"])
    assert (status, record["settings"]["num_inference_steps"]) == (0, 4)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(bonsai)
    pipeline.load_lora_weights(record["loras"][0]["file"], adapter_name="style")
    pipeline.set_adapters("style", record["loras"][0]["weight"])
    assert list(pipeline.transformer._packed_state.adapters["style"]) == [
        "single_transformer_blocks.0.attn.to_out"
    ]
    again = pipeline(prompt="a", generator=seeded(3), **record["settings"]).images[0]
    assert np.array_equal(Image.open(path.strip()), again)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guidance_scale": 4.0}, "no guidance scale, which is always 1"),
        ({"negative_prompt": "a"}, "no negative prompt"),
        ({"solver": "ddim"}, "no solver"),
        ({"guidance_interval": [0, 500]}, "no guidance interval"),
        ({"height": 18}, "multiples of 4"),
    ],
)
def test_a_setting_that_the_pipeline_would_ignore_is_refused(painter, settings, message):
    painter.check({"guidance_scale": 1.0, "negative_prompt": None})
    with pytest.raises(DiscretaError, match=message):
        painter.check(settings)


def test_the_page_encodes_a_prompt_once_stops_at_the_next_step_and_says_what_is_cut(painter):
    def report(done, total):
        assert total == 6
        if done == 3:
            raise StopDrawing

    studio = Studio(painter)
    fields = {"prompt": "a" * 600, "steps": 2, "height": 8, "width": 8, "count": 3}
    calls = []
    models = painter.pipeline.text_encoder, painter.denoiser
    hooks = [model.register_forward_hook(lambda m, *_: calls.append(m)) for model in models]
    *_, shown = galleries(studio, studio.first_form | fields, report)
    for hook in hooks:
        hook.remove()
    assert [calls.count(model) for model in models] == [1, 3]
    assert "after 1 of 3 pictures" in shown.notices
    assert "cut to 512 tokens" in shown.notices


def test_an_unconditional_pipeline_is_imported_and_sampled_by_the_commands(cli):
    made_low_bit(ddpm()).save_pretrained("source")
    assert "ternary layers in groups of 128" in cli("aquarius", "import", "source", "--out", "x")[1]
    assert len(cli("aquarius", "sample", "x", "--count", 2, "--steps", 2)[1].split()) == 2
    for arguments, message in [
        (["sample", "x", "a tree"], "takes no prompt"),
        (["sample", "x", "--width", 64], "takes no width"),
        (["sample", "x", "--vae", "source"], "has its own vae"),
        (["import", "source", "--out", "y", "--vae", "source"], "has its own encoders"),
        (["eval", "x"], "opens only in sample"),
    ]:
        status, _, error = cli("aquarius", *arguments)
        assert (status, message in error) == (2, True)


@pytest.mark.parametrize(("build", "prompt"), [(stand_ins.pixart, "a"), (stand_ins.dit, "2")])
def test_a_pipeline_without_a_callback_reports_each_step_of_its_own_defaults(build, prompt):
    painter = open_painter(imported(build(), Path()), "dense", "cpu")
    steps = []
    prompts = painter.encode([prompt], None)
    (image,) = painter.draw(prompts, [0], [0], {}, lambda: steps.append(1))
    assert (image.size, len(steps)) == ((16, 16), 20 if prompt == "a" else 50)
