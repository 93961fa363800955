"""Tiny pipelines of diffusers' own classes, with seeded random weights. They draw 16 px."""

import diffusers
import torch
import transformers
from full_size import clip_text_parts
from support import TINY_DDPM

_WIDTH = 32
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}


def vae(**keys):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        mid_block_add_attention=False,
        **{"scaling_factor": 1.0} | keys,
    )


def _projected_clip():
    encoder, tokenizer = clip_text_parts(_WIDTH, 12)
    encoder.config.projection_dim = _WIDTH
    return transformers.CLIPTextModelWithProjection(encoder.config).eval(), tokenizer


def _t5():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    sizes = {"d_model": _WIDTH, "d_kv": 16, "d_ff": _WIDTH, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=len(pieces), **sizes)
    return transformers.T5EncoderModel(config).eval(), tokenizer


def sdxl():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        use_linear_projection=True,
        cross_attention_dim=2 * _WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + _WIDTH,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        1000, 0.00085, 0.012, "scaled_linear", timestep_spacing="leading", steps_offset=1
    )
    first, tokenizer = clip_text_parts(_WIDTH, 12)
    second, _ = _projected_clip()
    return diffusers.StableDiffusionXLPipeline(
        vae(), first, second, tokenizer, tokenizer, unet, scheduler
    )


def flux():
    """Its class draws 256 px unless it is given a size."""
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=_WIDTH,
        pooled_projection_dim=_WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(8, 12, 12),
        **_HEADS,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    text = *clip_text_parts(_WIDTH, 12), *_t5()
    return diffusers.FluxPipeline(scheduler, vae(shift_factor=0.1), *text, transformer)


def sd3():
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=2 * _WIDTH,
        caption_projection_dim=64,
        pooled_projection_dim=2 * _WIDTH,
        pos_embed_max_size=16,
        **_HEADS,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    text = *_projected_clip(), *_projected_clip(), None, None  # as many run it, without T5
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae(shift_factor=0.1), *text)


def pixart():
    torch.manual_seed(0)
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=8, num_layers=2, cross_attention_dim=64, caption_channels=_WIDTH, **_HEADS
    )
    encoder, tokenizer = _t5()
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return diffusers.PixArtAlphaPipeline(tokenizer, encoder, vae(), transformer, scheduler)


def dit():
    """It draws from a class, and not from text."""
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(
        sample_size=8, num_layers=2, out_channels=8, **_HEADS
    )
    labels = {0: "tench, Tinca tinca", 1: "goldfish", 2: "shark"}
    return diffusers.DiTPipeline(transformer.eval(), vae(), diffusers.DDIMScheduler(), labels)


def latent_unconditional():
    torch.manual_seed(0)
    codec = diffusers.VQModel(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(8, 8),
        norm_num_groups=4,
    )
    return diffusers.LDMPipeline(
        codec, diffusers.UNet2DModel(**TINY_DDPM), diffusers.DDIMScheduler()
    )
