"""A step of a packed model on each backend, against diffusers in its fastest type, and peers.

A case is a model of `full_size.MODELS`, the picture's side and the batch, such as `klein:512:1`.
torchao and OpenVINO (with nncf) take part if they are installed.
"""

import argparse
import ctypes
import importlib.util
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import peers
import torch
from full_size import model_inputs, random_model_file
from harness import added_peak_mb, hardware, in_new_process, interleaved, print_table, seconds
from torch import Tensor

from discreta import aquarius
from discreta.aquarius.lowbit.backends import BACKENDS
from discreta.aquarius.storage.model_file import ModelFile
from discreta.devices import fastest_dtype, resolve_device

BASELINE, BEFORE = "diffusers", "native-before"
PEERS = ["torchao", "openvino"]
VARIANTS = ["native-1-thread", "native-bf16"]
CASES = ["558m:256:1", "558m:512:1", "klein:512:1", "ddpm:32:16"]
CALIBRATION_SIDES = {"558m": 256, "sd15": 256, "klein": 128, "ddpm": 32}
Step = Callable[[], Tensor]


def can_run(name: str, device: torch.device) -> bool:
    if name in PEERS:
        return bool(importlib.util.find_spec(name)) and (name == "torchao" or device.type == "cpu")
    backend = BACKENDS[name.partition("-")[0]]
    dtype = getattr(torch, backend.dtype) if backend.dtype else fastest_dtype(device)
    return backend.module.obstacle(device, dtype) is None


def load(name: str, model: str, device: torch.device, dtype: torch.dtype) -> Any:
    path = random_model_file(model)
    if name == "openvino":
        examples = [model_inputs(model, CALIBRATION_SIDES[model], 1, t) for t in (900, 500, 100)]
        return peers.openvino_file(path, examples)
    if name in (BASELINE, "torchao"):
        plain = peers.plain_unet(path, device, dtype)
        return plain if name == BASELINE else peers.torchao_unet(plain)
    asked = torch.bfloat16 if name.endswith("bf16") else None
    return aquarius.load_packed(path, name.partition("-")[0], device, asked)


def make_step(name: str, model: Any, inputs: peers.Inputs) -> Step:
    """Return the plain call, with nothing computed ahead. `gpu_speed.py` times CUDA's graphs."""
    if name == "openvino":
        return peers.openvino_step(model, inputs)
    if name == BEFORE:
        return lambda: torch.from_numpy(model(inputs).result())
    arguments = [x.to(model.device, model.dtype if x.ndim > 2 else x.dtype) for x in inputs]

    def step() -> Tensor:
        return model(*arguments).sample.float()

    return on_one_thread(step) if "1-thread" in name else step


def earlier_native(source: Path, model: str) -> Callable[[peers.Inputs], Any]:
    """Return a way to take steps in a process that imports Discreta from another `src` folder."""
    sys.path.insert(0, str(source))  # which the new process copies
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(int).result()
    sys.path.pop(0)
    return lambda inputs: pool.submit(_native_step, model, [x.numpy() for x in inputs])


@cache
def _native(model: str) -> Any:
    return aquarius.load_packed(random_model_file(model), "native")


def _native_step(model: str, arrays: list[Any]) -> Any:
    return _native(model)(*map(torch.from_numpy, arrays)).sample.numpy()


def on_one_thread(step: Step) -> Step:
    def alone() -> Tensor:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        output = step()
        torch.set_num_threads(threads)
        return output

    return alone


def speed_rows(
    model: str, names: list[str], device: torch.device, dtype: torch.dtype, options: Any
) -> Iterator[list[str]]:
    models = {name: load(name, model, device, dtype) for name in names}
    if options.before:
        models[BEFORE] = earlier_native(options.before, model)
    exact = None if dtype == torch.float32 else load(BASELINE, model, device, torch.float32)
    for case in (case for case in options.cases if case.startswith(model)):
        inputs = model_inputs(model, *map(int, case.split(":")[1:]))
        steps = {name: make_step(name, held, inputs) for name, held in models.items()}
        outputs = {name: step().clone() for name, step in steps.items()}  # this warms each one up
        expected = outputs[BASELINE] if exact is None else make_step(BASELINE, exact, inputs)()
        rounds = options.rounds or (50 if device.type == "cuda" else 5)
        times = interleaved(steps, rounds, warm_up=0)
        for name, time in times.items():
            error = float((outputs[name] - expected).norm() / expected.norm())
            speed_up = times[BASELINE] / time
            yield [case, name, f"{time * 1e3:,.1f}", f"{speed_up:.2f}", f"{error:.2%}"]


@torch.no_grad()
def footprint(name: str, model: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    held: list[Any] = []
    torch.zeros(1, device=device)

    def load_once() -> None:
        held.append(seconds(lambda: held.append(load(name, model, device, dtype))))

    loading, (unet, took) = added_peak_mb(load_once, device), held
    weights = (
        sum(p.nbytes for p in unet.parameters()) if name == BASELINE else unet.resident_bytes()
    )
    # Only a process's first step shows the buffers that a backend keeps from one step to the next.
    inputs = model_inputs(model, 32 if model == "ddpm" else 512, 1)
    arguments = [x.to(device, unet.dtype if x.ndim > 2 else x.dtype) for x in inputs]
    ctypes.CDLL(None).malloc_trim(0)  # or the step would hide in memory that loading freed
    step = added_peak_mb(partial(unet, *arguments), device)
    return [
        model,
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
    parser.add_argument("--only", nargs="+", choices=[*BACKENDS, *PEERS, *VARIANTS])
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--before", type=Path, help="also time `native` from this built `src`")
    parser.add_argument("--rounds", type=int, help="by default 5, and on a GPU 50")
    options = parser.parse_args()
    device = resolve_device(options.device)
    print(hardware(device))
    dtype = peers.fastest_plain_type(device)
    usual = [name for name in BACKENDS if name != "w2a8" or device.type == "cuda"]  # or it crawls
    asked = options.only or [*usual, *PEERS, *VARIANTS]
    names = [BASELINE, *(name for name in asked if can_run(name, device))]
    models = dict.fromkeys(case.partition(":")[0] for case in options.cases)
    if options.what == "speed":
        rows = (row for m in models for row in speed_rows(m, names, device, dtype, options))
        print_table(["case", "", "step, ms", "speed-up", "error against fp32"], rows)
        return
    for path in map(random_model_file, models):
        ModelFile.read(path).compacted().write(compact := path.with_suffix(".compact"))
        print(
            f"{path.name} and its compact form, MB:",
            *(f.stat().st_size / 1e6 for f in (path, compact)),
        )
        compact.unlink()
    header = ["model", "", "weights, MB", "load, s", "peak of loading", "peak of a step"]
    ours = [(name, model) for model in models for name in names if name in (BASELINE, *BACKENDS)]
    print_table(header, (in_new_process(footprint, *pair, device, dtype) for pair in ours))


if __name__ == "__main__":
    main()
