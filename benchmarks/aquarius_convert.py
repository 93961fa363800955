"""A converted unconditional model against its source, both in diffusers' own `DDIMPipeline`."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDIMPipeline
from harness import hardware, interleaved, print_table

from discreta import aquarius
from discreta.devices import fastest_dtype
from discreta.files import read_json


def pictures(unet: Any, scheduler: Any, count: int, steps: int) -> np.ndarray:
    """The noise is fp32 in every type, and has seeds that no conversion draws with."""
    pipeline = DDIMPipeline(unet, scheduler)
    pipeline.set_progress_bar_config(disable=True)
    drawn = []
    for start in range(0, count, 16):
        seeds = [torch.Generator().manual_seed(i) for i in range(start, min(count, start + 16))]
        options = {"generator": seeds, "num_inference_steps": steps, "output_type": "np"}
        drawn.append(pipeline(len(seeds), **options).images)
    return np.concatenate(drawn)


def fidelity(source: Any, models: dict[str, Any], count: int, steps: int) -> Iterator[list[Any]]:
    wanted = pictures(source.unet, source.scheduler, count, steps)
    for name, unet in models.items():
        errors = np.square(pictures(unet, source.scheduler, count, steps) - wanted).mean((1, 2, 3))
        pooled, each = -10 * np.log10(errors.mean()), -10 * np.log10(errors)
        yield [name, steps, count, f"{pooled:.1f}", f"{each.mean():.1f}", f"{each.min():.1f}"]


def speeds(source: Any, student: Any) -> Iterator[list[Any]]:
    """The original runs in the type that this CPU multiplies fastest."""
    unet, dtype = source.unet, fastest_dtype(torch.device("cpu"))
    torch.nn.Module.to(unet, dtype)
    side = unet.config.sample_size
    for batch in (1, 16):
        x = torch.randn(batch, unet.config.in_channels, side, side)
        steps = {
            "original": partial(unet, x.to(dtype, memory_format=torch.channels_last), 500),
            "native": partial(student, x, 500),
        }
        times = interleaved(steps, 21)
        cells = [f"{t * 1e3:.1f}" for t in times.values()]
        yield [batch, *cells, f"{times['original'] / times['native']:.2f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["fidelity", "speed"])
    parser.add_argument("run", type=Path, help="a folder that `convert` wrote")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--backends", nargs="+", default=["native"])
    parser.add_argument("--rounded", action="store_true", help="also the model before training")
    options = parser.parse_args()
    name = read_json(options.run / "conversion.json")["inputs"]["source"]
    source = DDIMPipeline.from_pretrained(name, low_cpu_mem_usage=False)
    models = {backend: aquarius.load_packed(options.run, backend) for backend in options.backends}
    if options.rounded:
        models["rounded"] = aquarius.load_packed(options.run / "teacher" / "rounded.safetensors")
    source.unet.to(memory_format=torch.channels_last)
    print(hardware(torch.device("cpu")))
    if options.what == "speed":
        header = ["batch", "original, ms", "native, ms", "speed-up"]
        print_table(header, speeds(source, aquarius.load_packed(options.run, "native")))
    else:
        header = ["", "steps", "pictures", "PSNR of all, dB", "mean of each", "lowest"]
        print_table(header, fidelity(source, models, options.count, options.steps))


if __name__ == "__main__":
    main()
