"""Stand-ins for Bonsai Image: FLUX.2 klein's classes, with seeded random weights."""

import diffusers
import tokenizers
import torch
import transformers

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
    "<|im_start|>"
)
FULL_SIZE = {
    "transformer": {
        "num_layers": 5,
        "num_single_layers": 20,
        "num_attention_heads": 24,
        "joint_attention_dim": 7680,
    },
    "text_encoder": {
        "vocab_size": 151_936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "vae": {},
}
TINY = {
    "transformer": {
        "in_channels": 16,
        "num_layers": 1,
        "num_single_layers": 1,
        "num_attention_heads": 1,
        "joint_attention_dim": 96,
        "mlp_ratio": 1.0,
    },
    "text_encoder": {
        "vocab_size": 264,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 30,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
    },
    "vae": {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
        "block_out_channels": (8, 8),
        "layers_per_block": 1,
        "latent_channels": 4,
        "norm_num_groups": 4,
    },
}
SMALL = {  # as deep as the real one, and a twelfth as wide
    "transformer": FULL_SIZE["transformer"]
    | {"in_channels": 16, "num_attention_heads": 2, "joint_attention_dim": 192},
    "text_encoder": TINY["text_encoder"]
    | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64},
    "vae": TINY["vae"],
}


def klein(sizes: dict[str, dict], large_on: str = "cpu") -> diffusers.DiffusionPipeline:
    """Return a float pipeline, whose denoiser and text encoder are on the device `large_on`."""
    torch.manual_seed(0)
    with torch.device(large_on):
        denoiser = diffusers.Flux2Transformer2DModel(guidance_embeds=False, **sizes["transformer"])
        config = transformers.Qwen3Config(tie_word_embeddings=True, **sizes["text_encoder"])
        encoder = transformers.Qwen3ForCausalLM(config).eval()
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={letter: number for number, letter in enumerate(letters)},
        merges=[],
        extra_special_tokens=["<|im_start|>", "<|im_end|>"],
        chat_template=_TEMPLATE,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    vae = diffusers.AutoencoderKLFlux2(**sizes["vae"]).eval()
    return diffusers.Flux2KleinPipeline(scheduler, vae, encoder, tokenizer, denoiser, True)
