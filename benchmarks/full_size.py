"""Stand-ins for the COCO recipe's encoders: their classes and sizes, with random weights."""

from pathlib import Path

import transformers
from diffusers import AutoencoderKL
from tokenizers.pre_tokenizers import ByteLevel


def write_vae(folder: Path) -> Path:
    """Write Stable Diffusion 1.5's autoencoder, of 84M parameters."""
    AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        sample_size=512,
    ).save_pretrained(folder)
    return folder


def write_qwen(folder: Path, layers: int = 4) -> Path:
    """Write a Qwen3.5 that is 1024 wide, with fewer layers, and with bytes for tokens."""
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.Qwen3_5Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokens),
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
    )
    transformers.Qwen3_5ForCausalLM(config).save_pretrained(folder)
    return folder
