"""Stable Diffusion 1.5's UNet, with random weights, through `convert` without its training.

The latents are 8 x 8 and the encoders are small, so that a CPU is done in minutes. It also
counts the operations of a step at 512 px, on which the recipe's estimate of time rests.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import diffusers
import torch
from full_size import clip_text_parts
from harness import hardware, memory_mb, seconds
from torch.utils.flop_counter import FlopCounterMode

from discreta import aquarius
from discreta.aquarius.conversion.request import Request
from discreta.aquarius.conversion.workflow import convert

KEYS = [
    *("conversion.samples=2", "conversion.calibration=0", "teacher.steps=1", "sampling.steps=1"),
    *("evaluation.prompts=[a cat]", "train.steps=0"),
]


def unet(side: int) -> diffusers.UNet2DConditionModel:
    """The class's other defaults are Stable Diffusion 1.5's."""
    return diffusers.UNet2DConditionModel(sample_size=side, cross_attention_dim=768)


def write_source(folder: Path) -> None:
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    vae = diffusers.AutoencoderKL(block_out_channels=(32,))
    scheduler = diffusers.PNDMScheduler(**betas, steps_offset=1)
    diffusers.StableDiffusionPipeline(
        vae, *clip_text_parts(768, 77), unet(8), scheduler, None, None, None, False
    ).save_pretrained(folder)


def main() -> None:
    print(hardware(torch.device("cpu")))
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        unet(64)(torch.empty(1, 4, 64, 64), 500, torch.empty(1, 77, 768))
    print(f"a forward pass at 512 px takes {counter.get_total_flops() / 1e12:.2f} TFLOP")
    with tempfile.TemporaryDirectory() as scratch:
        source, prompts, run = (Path(scratch, name) for name in ("source", "prompts.txt", "run"))
        write_source(source)
        prompts.write_text("a cat")
        request = Request.check(str(source), prompts, None, [*KEYS, *sys.argv[1:]])
        print(f"converting took {seconds(lambda: convert(request, run)):.0f} s")
        print(f"at the peak it held {memory_mb('VmHWM') / 1e3:.1f} GB")
        print(f"the file has {(run / 'model' / 'unet.safetensors').stat().st_size / 1e6:.1f} MB")
        packed = aquarius.load_packed(run, "native")
        low_bit = packed.file.blueprint.low_bit(packed.file.blueprint.skeleton())
        print(
            "its low-bit layers:", Counter(type(packed.get_submodule(n)).__name__ for n in low_bit)
        )
        output = packed(torch.randn(1, 4, 64, 64), 500, torch.randn(1, 77, 768)).sample
        print("a step at 512 px is finite:", bool(output.isfinite().all()))


if __name__ == "__main__":
    main()
