"""Two of diffusers' own UNets, packed: their size, and a step on `native` against diffusers.

Stable Diffusion 1.5's has random weights. `google/ddpm-cifar10-32` has its own, which are only
rounded: that ruins its pictures, and changes neither its size nor its speed.
"""

import argparse
import copy
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from diffusers import UNet2DConditionModel, UNet2DModel
from harness import hardware, interleaved, print_table

from discreta import aquarius
from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.storage.model_file import ModelFile

CPU = torch.device("cpu")
SKIP = ("conv_in", "conv_out", "time_embedding", "time_emb_proj")
MODELS = {
    # The class's other defaults are Stable Diffusion 1.5's.
    "sd15": lambda: UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
    "ddpm": lambda: UNet2DModel.from_pretrained("google/ddpm-cifar10-32"),
}
BATCHES = {"sd15": [1], "ddpm": [1, 16]}


def packed_file(name: str) -> Path:
    path = Path(tempfile.gettempdir(), f"discreta-{name}-rounded.safetensors")
    if not path.exists():
        torch.manual_seed(0)
        aquarius.save_packed(aquarius.make_lowbit(MODELS[name](), skip=SKIP), path)
    return path


def size_row(name: str) -> list[object]:
    path = packed_file(name)
    blueprint, unet = ModelFile.read(path).blueprint, aquarius.load_packed(path, "native")
    skeleton = blueprint.skeleton()
    count = sum(parameter.numel() for parameter in skeleton.parameters())
    kinds = Counter(type(unet.get_submodule(n)).__name__ for n in blueprint.low_bit(skeleton))
    detours = sum(m.is_detour for m in unet.modules() if isinstance(m, PackedLayer))
    sizes = (2 * count, path.stat().st_size, unet.resident_bytes())
    return [name, f"{count:,}", *(f"{size / 1e6:,.1f}" for size in sizes), dict(kinds), detours]


def step_inputs(unet: Any, batch: int, dtype: torch.dtype) -> tuple[Any, ...]:
    config, generator = unet.config, torch.Generator().manual_seed(0)
    x = torch.randn(batch, config.in_channels, *[config.sample_size] * 2, generator=generator)
    if isinstance(unet, UNet2DModel):
        return x.to(dtype), 473
    text = torch.randn(batch, 77, config.cross_attention_dim, generator=generator)
    return x.to(dtype), 473, text.to(dtype)


def speed_rows(name: str, dtype: torch.dtype, rounds: int) -> Iterator[list[object]]:
    """The baseline has the same weights, and the faster of the two memory layouts."""
    path = packed_file(name)
    turned = peers.plain_unet(path, CPU, dtype)
    straight = torch.nn.Module.to(copy.deepcopy(turned), memory_format=torch.contiguous_format)
    models = {"last": turned, "first": straight, "native": aquarius.load_packed(path, "native")}
    for batch in BATCHES[name]:
        steps = {k: partial(m, *step_inputs(m, batch, m.dtype)) for k, m in models.items()}
        outputs = {key: step().sample.float() for key, step in steps.items()}  # and warm up
        times = interleaved(steps, rounds, warm_up=0)
        baseline, ours = min(times["last"], times["first"]), times["native"]
        error = (outputs["native"] - outputs["last"]).norm() / outputs["last"].norm()
        milliseconds = (f"{time * 1e3:,.0f}" for time in (baseline, ours))
        yield [name, batch, *milliseconds, f"{baseline / ours:.2f}", f"{error:.1%}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["size", "speed"])
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(hardware(CPU))
    if options.what == "size":
        header = ["", "parameters", "fp16, MB", "file", "resident", "low-bit layers", "detours"]
        print_table(header, map(size_row, options.only))
        return
    dtype = peers.fastest_plain_type(CPU)
    rows = (row for name in options.only for row in speed_rows(name, dtype, options.rounds))
    print_table(["", "batch", "diffusers, ms", "native, ms", "speed-up", "relative L2"], rows)


if __name__ == "__main__":
    main()
