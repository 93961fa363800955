"""Writing a stand-in for Bonsai Image as its makers publish the real one, without holding it."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from klein_stand_in import klein
from torch import Tensor, nn

_GROUPS = 40_000  # in a pool of random values, which each tensor repeats from a place of its own
Pools = dict[str, tuple[list[int], Tensor]]  # each tensor's shape, and the values that it repeats


def write_source(
    folder: Path, sizes: dict[str, dict], mode: str = "ternary", as_mlx: bool = False
) -> None:
    """Write a pipeline in bf16, or as MLX's files."""
    pipeline = klein(sizes, large_on="meta")
    pipeline.save_config(folder)
    pipeline.vae.to(torch.bfloat16)
    for part in ("scheduler", "tokenizer", "vae"):
        getattr(pipeline, part).save_pretrained(folder / part)

    model = pipeline.transformer
    place = folder / ("transformer-packed-mflux" if as_mlx else "transformer")
    model.save_config(place)
    bits = 2 if mode == "ternary" else 1
    pools = _pools(
        model, model.inner_dim, lambda key: mode != "float" and "blocks" in key, bits, 128, as_mlx
    )
    _write(place / "diffusion_pytorch_model.safetensors", pools)

    model = pipeline.text_encoder
    place = folder / ("text_encoder-mlx-4bit" if as_mlx else "text_encoder")
    if as_mlx:
        model.config.quantization = {"bits": 4, "group_size": 64}
    model.config.save_pretrained(place)
    pools = _pools(model, model.config.hidden_size, lambda _: as_mlx, 4, 64, as_mlx)
    _write(place / "model.safetensors", pools)


def _pools(
    model: nn.Module,
    width: int,
    is_low_bit: Callable[[str], bool],
    bits: int,
    group: int,
    as_mlx: bool,
) -> Pools:
    """One low-bit group in a thousand is all zero, as some of the real ones are."""
    floats = (torch.randn(_GROUPS, group) * width**-0.5).bfloat16()
    largest = ((torch.rand(_GROUPS, 1) + 0.5) * width**-0.5).bfloat16()
    largest[::1000] = 0
    levels = max(2, 2**bits - 1)
    codes = torch.randint(levels, (_GROUPS, group))
    scales = 2 * largest / (levels - 1)
    biases = -largest
    fields = codes.view(_GROUPS, -1, 32 // bits) << torch.arange(0, 32, bits)
    words = fields.sum(2).to(torch.uint32)
    dense = (codes * scales.float() + biases).bfloat16()
    pools: Pools = {}
    for key, weight in model.named_parameters():
        start = int(torch.randint(_GROUPS // 2, ()))
        if weight.ndim == 1:
            pools[key] = list(weight.shape), torch.ones(len(weight), dtype=torch.bfloat16)
        elif as_mlx and is_low_bit(key):
            rows, columns = weight.shape
            pools[key] = [rows, columns * bits // 32], words[start:]
            pools[key.replace(".weight", ".scales")] = [rows, columns // group], scales[start:]
            pools[key.replace(".weight", ".biases")] = [rows, columns // group], biases[start:]
        else:
            pools[key] = list(weight.shape), (dense if is_low_bit(key) else floats)[start:]
    return pools


def _write(path: Path, tensors: Pools) -> None:
    header = {}
    end = 0
    for key, (shape, pool) in tensors.items():
        start = end
        end += torch.Size(shape).numel() * pool.element_size()
        kind = "U32" if pool.dtype == torch.uint32 else "BF16"
        header[key] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape, pool in tensors.values():
            content = pool.flatten().view(torch.uint8).numpy()
            size = torch.Size(shape).numel() * pool.element_size()
            for start in range(0, size, len(content)):
                file.write(content[: size - start].data)
