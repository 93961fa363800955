"""Stand-ins for large models: their classes and sizes, with random weights."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from diffusers import AutoencoderKL, Flux2Transformer2DModel, UNet2DConditionModel, UNet2DModel
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from discreta import aquarius

_UNET_ENDS = ("conv_in", "conv_out", "time_embedding", "time_emb_proj")


def _fifth_of_klein(**overrides: Any) -> Any:
    """FLUX.2 klein 4B has 5 double and 20 single blocks. Those alone are ternary in Bonsai."""
    sizes = {"num_layers": 1, "num_single_layers": 4, "num_attention_heads": 24} | overrides
    model = Flux2Transformer2DModel(joint_attention_dim=7680, guidance_embeds=False, **sizes)
    ends = [name for name, _ in model.named_children() if "blocks" not in name]
    return aquarius.make_lowbit(model, skip=[name for name in ends if name != "pos_embed"])


MODELS = {
    "558m": aquarius.build_unet,
    "klein": _fifth_of_klein,
    # The class's other defaults are Stable Diffusion 1.5's.
    "sd15": lambda: aquarius.make_lowbit(
        UNet2DConditionModel(sample_size=64, cross_attention_dim=768), skip=_UNET_ENDS
    ),
    # Its own weights, only rounded: that ruins its pictures, and leaves its size and its speed.
    "ddpm": lambda: aquarius.make_lowbit(
        UNet2DModel.from_pretrained("google/ddpm-cifar10-32"), skip=_UNET_ENDS
    ),
}


def random_model_file(name: str = "558m") -> Path:
    """Return a model's packed file, which is written once and then found again."""
    path = Path(tempfile.gettempdir(), f"discreta-{name}-random.safetensors")
    if not path.exists():
        torch.manual_seed(0)
        aquarius.save_packed(MODELS[name](), path)
    return path


def model_inputs(name: str, side: int, batch: int, timestep: int = 473) -> tuple[Tensor, ...]:
    """Return the arguments of one step of any of `MODELS`, for pictures of `side` pixels."""
    x, t, context = step_inputs(side, batch, timestep=timestep)
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(timestep))
    if name == "ddpm":
        return normal(batch, 3, side, side), t
    if name == "klein":  # at 512 px, 1,024 tokens of the picture and 512 of the text
        origin = torch.zeros(1)
        grid = torch.arange(side / 16)
        places = torch.cartesian_prod(origin, grid, grid, origin)
        words = torch.cartesian_prod(origin, origin, origin, torch.arange(len(places) / 2))
        tokens = normal(batch, len(places), 128), normal(batch, len(words), 7680)
        return *tokens, t.expand(batch) / 1000, places, words
    return x, t, normal(batch, 77, 768) if name == "sd15" else context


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


def write_vae(folder: Path, **overrides: Any) -> Path:
    """Write Stable Diffusion 1.5's autoencoder, of 84M parameters."""
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2} | overrides
    AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        sample_size=512,
        **sizes,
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
