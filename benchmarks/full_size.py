"""Stand-ins for the COCO recipe's models: their classes and sizes, with random weights."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from diffusers import AutoencoderKL
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from discreta import aquarius


def random_model_file() -> Path:
    """Return the 558M UNet's packed file, which is written once and then found again."""
    path = Path(tempfile.gettempdir(), "discreta-558m-random.safetensors")
    if not path.exists():
        torch.manual_seed(0)
        aquarius.save_packed(aquarius.build_unet(), path)
    return path


def step_inputs(
    side: int, batch: int = 1, device: torch.device | str = "cpu", timestep: int = 473
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the latents, the timestep and the text of one step, for pictures of `side` pixels."""
    generator = torch.Generator().manual_seed(side + timestep)
    x = torch.randn(batch, 4, side // 8, side // 8, generator=generator)
    context = torch.randn(batch, 32, 1024, generator=generator).to(device)
    return (
        x.to(device, memory_format=torch.channels_last),
        torch.tensor([timestep], device=device),
        context,
    )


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


def clip_text_parts(width: int, tokens: int, layers: int = 2) -> tuple[Any, Any]:
    """Return a CLIP text encoder and its tokenizer, which has bytes for tokens."""
    alphabet = sorted(ByteLevel.alphabet())
    words = [*alphabet, *(f"{byte}</w>" for byte in alphabet), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=tokens)
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=tokens,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.CLIPTextModel(config).eval(), tokenizer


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
