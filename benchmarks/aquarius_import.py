"""`import`, on stand-ins for Bonsai Image with random weights. All but `fidelity` are full-size.

python benchmarks/aquarius_import.py fidelity FOLDER
python benchmarks/aquarius_import.py import FOLDER [--mlx]   writes 25 GB there, or 7
python benchmarks/aquarius_import.py draw FOLDER             after `import`
python benchmarks/aquarius_import.py step FOLDER             after `import`, without --mlx
"""

import argparse
import time
from pathlib import Path

import diffusers
import torch
from harness import hardware, in_new_process, memory_mb, print_table, seconds
from klein_files import write_source
from klein_stand_in import FULL_SIZE, SMALL
from PIL import Image
from torch import Tensor, nn

from discreta import aquarius, cli
from discreta.aquarius.conversion.comparison import psnr
from discreta.aquarius.pipeline.stock import draw, open_stock
from discreta.devices import fastest_dtype

CPU = torch.device("cpu")
PROMPTS = ["a bonsai tree", "a red bus", "a fox in the snow", "a bowl of soup"]


@torch.no_grad()
def run_fidelity(folder: Path) -> None:
    """Compare with diffusers in float32. Its pictures from other seeds show what a miss scores."""

    def pictures(pipeline: diffusers.DiffusionPipeline, first_seed: int = 0) -> list[Image.Image]:
        seeds = range(first_seed, first_seed + len(PROMPTS))
        return draw(pipeline, PROMPTS, seeds, height=64, width=64)

    rows = []
    for mode in ("ternary", "binary"):
        write_source(folder / mode, SMALL, mode)
        packed = aquarius.import_pipeline(folder / mode, folder / f"{mode}-packed")
        source = diffusers.DiffusionPipeline.from_pretrained(folder / mode, dtype=torch.float32)
        inputs = _inputs(source.transformer, 16, 64)
        exact = aquarius.load_packed(packed, "dense")
        difference = (exact(**inputs).sample - source.transformer(**inputs).sample).abs().max()
        expected = pictures(source)
        found = pictures(open_stock(packed, "native"))
        lowest = min(psnr([a], [b]) for a, b in zip(found, expected, strict=True))
        scores = psnr(found, expected), lowest, psnr(pictures(source, len(PROMPTS)), expected)
        rows.append([exact.file.mode, f"{difference:.1e}", *(f"{x:.1f}" for x in scores)])
    print_table(["", "Difference on dense", "PSNR on native, dB", "Lowest", "Other seeds"], rows)


def command(*words: object) -> list[str]:
    """Run a command. Return its seconds on the CPU, and the whole process's peak memory."""
    start = time.process_time()
    cli.main(["aquarius", *map(str, words)])
    return [f"{time.process_time() - start:.0f}", f"{memory_mb('VmHWM') / 1000:.2f}"]


def run_import(folder: Path, as_mlx: bool) -> None:
    write_source(folder / "source", FULL_SIZE, as_mlx=as_mlx)
    row = in_new_process(command, "import", folder / "source", "--out", folder / "packed")
    size = (folder / "packed" / "transformer" / "unet.safetensors").stat().st_size
    print_table(
        ["CPU seconds", "Peak, GB", "The denoiser's file, GB"], [[*row, f"{size / 1e9:.3f}"]]
    )


def run_draw(folder: Path) -> None:
    size = "--height", 512, "--width", 512
    words = "sample", folder / "packed", PROMPTS[0], *size, "--out", folder / "samples"
    print_table(["CPU seconds", "Peak, GB"], [in_new_process(command, *words, "--device", "cpu")])


@torch.no_grad()
def run_step(folder: Path) -> None:
    """Time a dense step at 512 px between two packed ones, after a small call of each model."""
    dtype = fastest_dtype(CPU)
    dense = diffusers.Flux2Transformer2DModel.from_pretrained(
        folder / "source" / "transformer", dtype=torch.bfloat16
    )
    casts = _widen_block_by_block(dense) if dtype == torch.float32 else []
    packed = aquarius.load_packed(folder / "packed")

    def step(model: nn.Module, side: int, tokens: int) -> tuple[float, Tensor]:
        inputs = _inputs(model, side, tokens, dtype if model is dense else torch.float32)
        casts.clear()
        start = time.perf_counter()
        output = model(**inputs).sample
        return time.perf_counter() - start - sum(casts), output.float()

    step(dense, 4, 16)
    step(packed, 4, 16)
    before, found = step(packed, 32, 512)
    slow, expected = step(dense, 32, 512)
    after, _ = step(packed, 32, 512)
    error = (found - expected).norm() / expected.norm()
    speed_up = 2 * slow / (before + after)
    print_table(
        [f"diffusers in {dtype}, s", f"{packed.backend}, s", "Speed-up", "Error"],
        [[f"{slow:.1f}", f"{before:.1f} and {after:.1f}", f"{speed_up:.2f}", f"{error:.1%}"]],
    )


def _widen_block_by_block(model: nn.Module) -> list[float]:
    """Run in float32 without its 16 GB. Return the list of the casts' seconds, to subtract."""
    spent: list[float] = []

    def widen(block: nn.Module, _: object) -> None:
        block.narrow = block.state_dict()
        spent.append(seconds(block.float))

    def narrow(block: nn.Module, *_: object) -> None:
        spent.append(seconds(lambda: block.load_state_dict(block.narrow, assign=True)))

    for child in model.children():
        if not isinstance(child, nn.ModuleList):
            child.float()
            continue
        for block in child:
            block.register_forward_pre_hook(widen)
            block.register_forward_hook(narrow)
    return spent


def _inputs(
    model: nn.Module, side: int, tokens: int, dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    torch.manual_seed(0)
    text = torch.randn(1, tokens, model.config.joint_attention_dim)
    return {
        "hidden_states": torch.randn(1, side**2, model.config.in_channels).to(dtype),
        "encoder_hidden_states": text.to(dtype),
        "timestep": torch.tensor([0.75], dtype=dtype),
        "img_ids": diffusers.Flux2KleinPipeline._prepare_latent_ids(torch.empty(1, 1, side, side)),
        "txt_ids": diffusers.Flux2KleinPipeline._prepare_text_ids(text),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["fidelity", "import", "draw", "step"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mlx", action="store_true", help="write the source as MLX's files")
    arguments = parser.parse_args()
    print(hardware(CPU))
    if arguments.what == "import":
        run_import(arguments.folder, arguments.mlx)
    elif arguments.mlx:
        parser.error("--mlx is for import")
    else:
        runs = {"fidelity": run_fidelity, "draw": run_draw, "step": run_step}
        runs[arguments.what](arguments.folder)
