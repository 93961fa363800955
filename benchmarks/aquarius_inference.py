"""A step of the 558M UNet on every backend, against diffusers in its fastest type, and peers.

torchao and OpenVINO (with nncf) take part if they are installed.
"""

import argparse
import ctypes
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from full_size import random_model_file, step_inputs
from harness import added_peak_mb, hardware, in_new_process, interleaved, print_table, seconds
from torch import Tensor

from discreta import aquarius
from discreta.aquarius.diffusion.cuda_graphs import GraphKeeper
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.lowbit.backends import BACKENDS
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.storage.model_file import ModelFile
from discreta.devices import fastest_dtype, resolve_device

BASELINE, ONE_THREAD = "diffusers", "native-1-thread"
PEERS = ["torchao", "openvino"]
Step = Callable[[], Tensor]


def can_run(name: str, device: torch.device) -> bool:
    if name in PEERS:
        return bool(importlib.util.find_spec(name)) and (name == "torchao" or device.type == "cpu")
    backend = BACKENDS[name.partition("-")[0]]
    dtype = getattr(torch, backend.dtype) if backend.dtype else fastest_dtype(device)
    return backend.module.obstacle(device, dtype) is None


def load(name: str, path: Path, device: torch.device, dtype: torch.dtype) -> Any:
    if name == "openvino":
        return peers.openvino_file(path, [step_inputs(256, timestep=t) for t in (900, 500, 100)])
    if name in (BASELINE, "torchao"):
        plain = peers.plain_unet(path, device, dtype)
        return plain if name == BASELINE else peers.torchao_unet(plain)
    return aquarius.load_packed(path, name.partition("-")[0], device)


def make_step(name: str, model: Any, inputs: peers.Inputs) -> Step:
    """Return the plain call, with nothing computed ahead; on CUDA, each one's graph."""
    if name == "openvino":
        return peers.openvino_step(model, inputs)
    x, t, context = (i.to(model.dtype) if i.is_floating_point() else i for i in inputs)
    if x.is_cuda and name in BACKENDS:
        with GraphKeeper().lend(Denoiser(model, t.tolist(), Conditioning(context)), x) as replay:
            return partial(replay, x, 0)

    def step() -> Tensor:
        return model(x, t, context).sample.float()

    return graphed(step) if x.is_cuda else on_one_thread(step) if name == ONE_THREAD else step


def graphed(step: Step) -> Step:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step()
    return lambda _keeps_inputs_alive=step: graph.replay() or output


def on_one_thread(step: Step) -> Step:
    def alone() -> Tensor:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        output = step()
        torch.set_num_threads(threads)
        return output

    return alone


def speed_rows(models: dict[str, Any], inputs: peers.Inputs, rounds: int) -> Iterator[list[str]]:
    steps = {name: make_step(name, model, inputs) for name, model in models.items()}
    outputs = {name: step().clone() for name, step in steps.items()}  # this warms each one up
    times, expected = interleaved(steps, rounds, warm_up=0), outputs[BASELINE]
    for name, time in times.items():
        error = float((outputs[name] - expected).norm() / expected.norm())
        case = f"{8 * inputs[0].shape[-1]}, {len(inputs[0])}"
        yield [case, name, f"{time * 1e3:,.1f}", f"{times[BASELINE] / time:.2f}", f"{error:.2%}"]


@torch.no_grad()
def footprint(name: str, path: Path, device: torch.device, dtype: torch.dtype) -> list[str]:
    held: list[Any] = []
    torch.zeros(1, device=device)

    def load_once() -> None:
        held.append(seconds(lambda: held.append(load(name, path, device, dtype))))

    loading, (unet, took) = added_peak_mb(load_once, device), held
    weights = (
        sum(p.nbytes for p in unet.parameters()) if name == BASELINE else unet.resident_bytes()
    )
    # Only a process's first step shows the buffers that a backend keeps from one step to the next.
    x, t, context = step_inputs(512, device=device)
    ctypes.CDLL(None).malloc_trim(0)  # or the step would hide in memory that loading freed
    step = added_peak_mb(partial(unet, x.to(unet.dtype), t, context.to(unet.dtype)), device)
    return [
        name,
        f"{weights / 1e6:.1f}",
        f"{took:.1f}",
        f"{loading:.0f}",
        f"{weights / 1e6 + step:.0f}",
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["speed", "memory"], default="speed")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", default=[*BACKENDS, *PEERS, ONE_THREAD])
    parser.add_argument("--sizes", nargs="+", type=int, default=[256, 512])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--rounds", type=int, help="by default 5, and on a GPU 50")
    options = parser.parse_args()
    device, path = resolve_device(options.device), random_model_file()
    print(hardware(device))
    dtype = peers.fastest_plain_type(device)
    names = [BASELINE, *(name for name in options.only if can_run(name, device))]
    if options.what == "memory":
        ModelFile.read(path).compacted().write(compact := path.with_suffix(".compact"))
        print(
            "the file and the compact one, MB:", *(f.stat().st_size / 1e6 for f in (path, compact))
        )
        compact.unlink()
        header = ["", "weights, MB", "load, s", "peak of loading", "peak of a 512 px step"]
        ours = [name for name in names if name in (BASELINE, *BACKENDS)]
        print_table(header, (in_new_process(footprint, name, path, device, dtype) for name in ours))
        return
    models = {name: load(name, path, device, dtype) for name in names}
    rounds = options.rounds or (50 if device.type == "cuda" else 5)
    cases = (
        step_inputs(side, batch, device) for batch in options.batches for side in options.sizes
    )
    rows = (row for inputs in cases for row in speed_rows(models, inputs, rounds))
    print_table(["px, batch", "", "step, ms", "speed-up", "relative L2"], rows)


if __name__ == "__main__":
    main()
