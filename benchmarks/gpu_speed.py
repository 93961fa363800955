"""One backend on a GPU, with and without graphs, against diffusers with dense 16-bit weights.

`gpu_check.py` runs this with `prepare`, for the models, and then with each backend. The weights are
random. Each row is added to `rows.jsonl` as soon as it is measured.
"""

import argparse
import gc
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import peers
import torch
from aquarius_image import plain_picture
from diffusers import AutoencoderKL
from full_size import MODELS, model_inputs, step_inputs, write_qwen, write_vae
from harness import interleaved
from torch import Tensor

from discreta import aquarius
from discreta.aquarius import AquariusPipeline
from discreta.aquarius.config import PipelineConfig
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.lowbit.backend_table import BACKENDS
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.pipeline.prompts import EncodedPrompts
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.original import SETTINGS
from discreta.devices import fastest_dtype, resolve_device

Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Scale:
    cases: dict[str, list[tuple[int, int]]]
    """The sides and the batches at which a step of each model is timed."""
    picture_sides: tuple[int, ...]
    picture_steps: int
    step_rounds: int
    picture_rounds: int
    sizes: dict[str, dict[str, Any]] = field(default_factory=dict)


FULL = Scale(
    cases={"558m": [(256, 1), (512, 1), (512, 8)], "klein": [(1024, 1)]},
    picture_sides=(256, 512),
    picture_steps=20,
    step_rounds=7,
    picture_rounds=2,
)
TINY = Scale(
    cases={"558m": [(16, 1)], "klein": [(32, 1)]},
    picture_sides=(16,),
    picture_steps=1,
    step_rounds=1,
    picture_rounds=1,
    sizes={
        "558m": {
            "block_out_channels": (32,),
            "down_block_types": ["DownBlock2D"],
            "up_block_types": ["UpBlock2D"],
            "layers_per_block": 1,
        },
        "klein": {"num_single_layers": 1, "num_attention_heads": 1, "mlp_ratio": 1.0},
        "vae": {"block_out_channels": (32,) * 4, "layers_per_block": 1},
    },
)


def write_models(folder: Path, scale: Scale) -> None:
    torch.manual_seed(0)
    for name in scale.cases:
        model = MODELS[name](**scale.sizes.get(name, {}))
        aquarius.save_packed(model, folder / f"{name}.safetensors")
    sources = {
        "text_encoder": Source.find("text encoder", str(write_qwen(folder / "qwen", layers=1))),
        "vae": Source.find("VAE", str(write_vae(folder / "vae", **scale.sizes.get("vae", {})))),
    }
    encoders = FrozenEncoders(PipelineConfig.model_validate(SETTINGS), sources)
    encoders.write_folder(ModelFile.read(folder / "558m.safetensors"), folder / "pipeline")


def compile_kernels(folder: Path, scale: Scale, device: torch.device) -> None:
    """Triton compiles for each shape of layer, and keeps that on disk for the timed processes."""
    for backend, name in product(("w2a8", "unpack"), scale.cases):
        path = folder / f"{name}.safetensors"
        model = aquarius.load_packed(path, backend, device, fastest_dtype(device))
        for case in scale.cases[name]:
            step_of(model, model_inputs(name, *case))()


def add_row(table: str, row: dict[str, object]) -> None:
    print(row)
    with Path("rows.jsonl").open("a") as file:
        print(json.dumps([table, row]), file=file)


def memory_watch() -> Callable[[], float]:
    """Return a function for the GPU's peak in MB, above what it holds now."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return lambda: (torch.cuda.max_memory_allocated() - held) / 1e6


def step_of(model: Any, inputs: peers.Inputs) -> Step:
    """Return the plain call, with nothing computed ahead."""
    arguments = [x.to(model.device, model.dtype if x.ndim > 2 else x.dtype) for x in inputs]
    return lambda: model(*arguments).sample.float()


def graphed(step: Step) -> Step:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step()
    return lambda _keeps_inputs_alive=step: graph.replay() or output


def time_steps(backend: str, name: str, folder: Path, scale: Scale, device: torch.device) -> None:
    path = folder / f"{name}.safetensors"
    peak_since = memory_watch()
    ours = aquarius.load_packed(path, backend, device, fastest_dtype(device))
    peak = peak_since()
    plain = peers.plain_unet(path, device, fastest_dtype(device))
    exact = peers.plain_unet(path, device, torch.float32)
    memory = {
        "Dense weights, MB": f"{sum(p.nbytes for p in plain.parameters()) / 1e6:,.0f}",
        "Resident weights, MB": f"{ours.resident_bytes() / 1e6:,.0f}",
        "The peak of loading, MB": f"{peak:,.0f}",
    }
    add_row("Memory", {"Backend": f"`{backend}`", "Model": name, **memory})
    for side, batch in scale.cases[name]:
        inputs = model_inputs(name, side, batch)
        expected = step_of(exact, inputs)()
        for has_graphs in (False, True):
            steps = {"plain": step_of(plain, inputs), "ours": step_of(ours, inputs)}
            if has_graphs:
                steps = {key: graphed(step) for key, step in steps.items()}
            errors = {k: (step() - expected).norm() / expected.norm() for k, step in steps.items()}
            times = interleaved(steps, scale.step_rounds, warm_up=0)  # the errors warmed them up
            row = {
                "Backend": f"`{backend}`",
                "Case": f"{name}, {side} px, batch {batch}",
                "Graphs": "Both" if has_graphs else "Neither",
                f"diffusers in {_type_of(plain)}, ms": f"{times['plain'] * 1e3:,.1f}",
                "Ours, ms": f"{times['ours'] * 1e3:,.1f}",
                "Speed-up": f"{times['plain'] / times['ours']:.2f}",
                "diffusers' error": f"{errors['plain']:.2%}",
                "Our error": f"{errors['ours']:.2%}",
            }
            add_row("A step, with its relative error against fp32", row)


def time_pictures(backend: str, folder: Path, scale: Scale, device: torch.device) -> None:
    """Time the denoising and the decoder. The text is encoded already."""
    peak_since = memory_watch()
    pipeline = AquariusPipeline.from_pretrained(folder / "pipeline", backend, device=device)
    pipeline.set_progress_bar_config(disable=True)
    text = Conditioning(step_inputs(8, device=device)[2])

    def draw(side: int, has_graphs: bool) -> object:
        pipeline.cuda_graphs = has_graphs
        return pipeline(EncodedPrompts(text, text, 1, False), side, side, scale.picture_steps)

    peaks = {}
    for side in scale.picture_sides:  # before the baseline or a graph takes any memory
        torch.cuda.reset_peak_memory_stats()
        draw(side, has_graphs=False)
        peaks[side] = peak_since()
    dtype = fastest_dtype(device)
    unet = peers.plain_unet(folder / "558m.safetensors", device, dtype)
    vae = AutoencoderKL.from_pretrained(folder / "vae")
    torch.nn.Module.to(vae, device, dtype, memory_format=torch.channels_last)
    for side in scale.picture_sides:
        plain = partial(plain_picture, lambda _: text, unet, vae, scale.picture_steps, side)
        ours = {"eager": partial(draw, side, False), "graphs": partial(draw, side, True)}
        times = interleaved({"plain": plain, **ours}, scale.picture_rounds)
        row = {
            "Backend": f"`{backend}`",
            "Side": side,
            f"diffusers in {_type_of(unet)}, s": f"{times['plain']:.3f}",
            "Without graphs, s": f"{times['eager']:.3f}",
            "With graphs, s": f"{times['graphs']:.3f}",
            "Graphs' speed-up": f"{times['eager'] / times['graphs']:.2f}",
            "Peak without graphs, MB": f"{peaks[side]:,.0f}",
        }
        add_row(f"A picture of {scale.picture_steps} steps from the UNet, with its decoder", row)


def _type_of(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["prepare", *BACKENDS])
    parser.add_argument("--models", type=Path, required=True, help="the folder of the models")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    scale = TINY if options.tiny else FULL
    folder = options.models.resolve()
    device = resolve_device("cuda")
    if options.what == "prepare":
        write_models(folder, scale)
        compile_kernels(folder, scale, device)
        return
    time_steps(options.what, "558m", folder, scale, device)
    time_pictures(options.what, folder, scale, device)
    time_steps(options.what, "klein", folder, scale, device)


if __name__ == "__main__":
    main()
