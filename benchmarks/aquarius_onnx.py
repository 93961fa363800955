"""The ONNX export against `dense`: a trained model's pictures, or the 558M UNet's size and step."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from full_size import random_model_file, step_inputs
from harness import added_peak_mb, hardware, interleaved, print_table, seconds

from discreta import aquarius
from discreta.aquarius.export.draw import Model
from discreta.aquarius.export.folder import CPU, export
from discreta.aquarius.storage.model_file import find_model_file


def pictures(run: str, prompts: list[str], count: int, folder: Path) -> None:
    export(find_model_file(run), folder, [None, None], {})
    pipeline = aquarius.AquariusPipeline.from_pretrained(run, "dense", dtype=torch.float32)
    model, ratios = Model(folder), []
    for seed in range(count):
        ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
        prompt = prompts[seed % len(prompts)]
        expected = pipeline(prompt, generator=ours, output_type="np").images[0]
        found = model.draw(prompt, lambda shape, g=theirs: torch.randn(shape, generator=g).numpy())
        ratios.append(-10 * np.log10(np.square(found - expected, dtype=np.float64).mean()))
    row = [count, f"{np.median(ratios):.1f}", f"{min(ratios):.1f}"]
    print_table(["pictures", "median PSNR, dB", "lowest"], [row])


def full_size(folder: Path, rounds: int) -> None:
    path, (x, timestep, context) = random_model_file(), step_inputs(256)
    took = seconds(lambda: export(path, folder, list(x.shape[2:]), {}))
    size = sum(file.stat().st_size for file in folder.iterdir())
    arrays = {"latents": x, "timestep": timestep.float(), "context": context}
    arrays["mask"] = torch.ones(context.shape[:2], dtype=torch.int64)
    inputs, held = {name: tensor.contiguous().numpy() for name, tensor in arrays.items()}, []
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()

    def first_step() -> None:
        held.append(onnxruntime.InferenceSession(folder / "unet.onnx", settings))
        held.append(torch.from_numpy(held[0].run(None, inputs)[0]))

    peak, (session, found) = added_peak_mb(first_step, CPU), held
    dense = partial(aquarius.load_packed(path, "dense", dtype=torch.float32), x, timestep, context)
    expected = dense().sample
    times = interleaved({"onnx": partial(session.run, None, inputs), "dense": dense}, rounds, 0)
    error = (found - expected).norm() / expected.norm()
    row = [f"{size / 1e6:.1f}", f"{took:.0f}", f"{peak:,.0f}", f"{error:.1e}"]
    header = ["export, MB", "export, s", "peak of a step at 256 px, MB", "relative L2"]
    print_table([*header, "step, s", "dense's"], [row + [f"{t:.2f}" for t in times.values()]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="without it, the 558M UNet with random weights")
    parser.add_argument("prompts", nargs="*", default=["a picture"])
    parser.add_argument("--count", type=int, default=30, help="of pictures")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    options = parser.parse_args()
    print(hardware(CPU), "onnxruntime", onnxruntime.__version__)
    with tempfile.TemporaryDirectory() as folder:
        if options.run:
            pictures(options.run, options.prompts, options.count, Path(folder))
        else:
            full_size(Path(folder), options.rounds)


if __name__ == "__main__":
    main()
