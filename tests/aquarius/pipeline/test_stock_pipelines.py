"""A packed UNet in diffusers' own pipelines, against a stock UNet with the same weights."""

import diffusers
import numpy as np
import pytest
import torch
from full_size import clip_text_parts
from PIL import Image
from support import TINY_DDPM, TINY_UNET, picture, seeded

from discreta import aquarius
from discreta.aquarius.lowbit.layers import low_bit_layers


def packed_and_stock(build):
    trained, stock = aquarius.make_lowbit(build(), skip=["conv_in", "conv_out"]), build()
    aquarius.save_packed(trained, "unet")
    rounded = {f"{n}.weight": m.low_bit_weight() for n, m in low_bit_layers(trained).items()}
    stock.load_state_dict(trained.state_dict() | rounded)
    return aquarius.load_packed("unet"), stock.eval()


def draw(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(generator=seeded(), num_inference_steps=2, output_type="np", **options).images


def test_an_unconditional_pipeline_draws_the_same_and_saves_and_opens_its_packed_unet(cli):
    packed, stock = (
        diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
        for unet in packed_and_stock(lambda: diffusers.UNet2DModel(**TINY_DDPM))
    )
    assert np.abs(draw(packed.to("cpu")) - draw(stock)).mean() < 0.01
    packed.save_pretrained("packed")
    assert np.array_equal(draw(diffusers.DDIMPipeline.from_pretrained("packed")), draw(packed))
    stock.save_pretrained("stock")
    status, _, error = cli("aquarius", "pack", "stock", "--out", "out")
    assert status == 2
    assert "stock: a model of diffusers" in error
    assert cli("aquarius", "import", "stock", "--out", "out")[0] == 0  # its weights are ternary
    imported = diffusers.DiffusionPipeline.from_pretrained("out")
    assert np.abs(draw(imported) - draw(stock)).mean() < 0.01
    imported.unet = aquarius.load_packed("packed")  # a pipeline's folder gives its denoiser
    assert np.array_equal(draw(imported), draw(packed))


@pytest.mark.parametrize(
    ("kind", "channels", "options"),
    [
        ("", 4, {}),
        ("Img2Img", 4, {"image": picture(0, (16, 16)), "strength": 0.6}),
        (
            "Inpaint",
            9,
            {"image": picture(0, (16, 16)), "mask_image": Image.new("L", (16, 16), 255)},
        ),
    ],
)
def test_stable_diffusion_s_pipelines_draw_the_same(kind, channels, options):
    config = {**TINY_UNET, "block_out_channels": (32,), "in_channels": channels, "sample_size": 16}
    parts = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    parts["vae"] = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    parts["scheduler"] = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    text = {key: torch.randn(1, 5, 32) for key in ("prompt_embeds", "negative_prompt_embeds")}
    pipeline = getattr(diffusers, f"StableDiffusion{kind}Pipeline")
    packed, stock = (
        draw(pipeline(unet=unet, requires_safety_checker=False, **parts), **text, **options)
        for unet in packed_and_stock(lambda: aquarius.build_unet("float", **config))
    )
    assert np.abs(packed - stock).mean() < 0.1 * stock.std()


@pytest.mark.parametrize(
    ("backend", "dtype"), [("unpack", torch.bfloat16), ("unpack", torch.float32), ("auto", None)]
)
@pytest.mark.parametrize("kind", ["XL", "ControlNet"])
def test_a_unet_in_another_type_than_the_rest_of_its_pipeline_draws(kind, backend, dtype):
    config = {**TINY_UNET, "block_out_channels": (32,), "sample_size": 4}
    parts = {"text_encoder": None, "tokenizer": None}
    parts["vae"] = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    parts["scheduler"] = diffusers.EulerDiscreteScheduler(steps_offset=1)
    options = {"prompt_embeds": torch.randn(1, 5, 32), "guidance_scale": 1}
    if kind == "XL":
        config |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        config |= {"projection_class_embeddings_input_dim": 32}
        parts |= {"text_encoder_2": None, "tokenizer_2": None}
        options["pooled_prompt_embeds"] = torch.randn(1, 8)
    _, stock = packed_and_stock(lambda: aquarius.build_unet("float", **config))
    if kind == "ControlNet":
        parts["controlnet"] = diffusers.ControlNetModel.from_unet(
            stock, conditioning_embedding_out_channels=(8,)
        )
        torch.nn.init.normal_(parts["controlnet"].controlnet_mid_block.weight, std=0.1)
        parts |= {"safety_checker": None, "feature_extractor": None}
        parts["requires_safety_checker"] = False
        options["image"] = picture(0, (8, 8))
    # The text encoder sets the type of the latents.
    parts["text_encoder_2" if kind == "XL" else "text_encoder"] = clip_text_parts(8, 12)[0]
    parts.get("text_encoder_2", parts["text_encoder"]).config.projection_dim = 8
    pipeline = getattr(diffusers, f"StableDiffusion{kind}Pipeline")
    found, expected = (
        draw(pipeline(unet=unet, **parts), height=8, width=8, **options)
        for unet in (aquarius.load_packed("unet", backend, dtype=dtype), stock)
    )
    assert np.abs(found - expected).mean() < 0.1 * expected.std()
