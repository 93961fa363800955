"""The 558M UNet on every backend, against plain diffusers in the device's fastest type."""

import argparse
import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import added_peak_mb, hardware, in_new_process, interleaved, print_table, seconds
from torch import Tensor

from discreta import aquarius
from discreta.aquarius.backends import BACKENDS
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.diffusion.graphs import GraphKeeper
from discreta.aquarius.diffusion.process import CLEAN, Process
from discreta.aquarius.diffusion.samplers import ddim
from discreta.aquarius.diffusion.unet import UNET
from discreta.aquarius.storage.model_file import ModelFile
from discreta.devices import PRECISIONS, fastest_dtype, resolve_device

BASELINE, PEER = "diffusers", "torchao int8"
TIMESTEPS = Process().timesteps(20)
Step = Callable[[Tensor, int], Tensor]


def random_model_file() -> Path:
    path = Path(tempfile.gettempdir(), "discreta-558m-random.safetensors")
    if not path.exists():
        torch.manual_seed(0)
        aquarius.save_packed(aquarius.build_unet(), path)
    return path


def plain_unet(path: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """Return diffusers' own UNet, channels-last, with the file's weights."""
    file = ModelFile.read(path)
    unet = file.blueprint.skeleton()
    weights = {
        key: file.tensors[key].to(device, dtype)
        if key in file.tensors
        else file.quantized(key.removesuffix(".weight"), value.shape, device).dequantize(dtype)
        for key, value in unet.state_dict().items()
    }
    unet.load_state_dict(weights, assign=True)
    return torch.nn.Module.to(unet, memory_format=torch.channels_last).eval().requires_grad_(False)


def fastest_plain_type(device: torch.device) -> torch.dtype:
    """Time a slice of the UNet in each type; the whole would take minutes in an emulated one."""
    unet = aquarius.build_unet("float", block_out_channels=(256, 512), layers_per_block=1).eval()
    x, context = inputs(512 if device.type == "cuda" else 64, 1, device)
    steps = {}
    for name, dtype in PRECISIONS.items():
        model = torch.nn.Module.to(
            copy.deepcopy(unet), device, dtype, memory_format=torch.channels_last
        )
        steps[name] = partial(plain_step(model, x, context), x, 0)
    times = interleaved(steps, 20 if device.type == "cuda" else 1)
    print(
        "a two-level UNet in each type:", {name: f"{t * 1e3:.1f} ms" for name, t in times.items()}
    )
    return PRECISIONS[min(times, key=times.__getitem__)]


def torchao_unet(plain: Any) -> Any:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    unet = copy.deepcopy(plain)
    quantize_(
        unet,
        Int8DynamicActivationInt8WeightConfig(),
        lambda layer, name: (
            isinstance(layer, torch.nn.Linear) and UNET.full_precision.isdisjoint(name.split("."))
        ),
    )
    return unet


def inputs(side: int, batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(side)
    x = torch.randn(batch, 4, side // 8, side // 8, generator=generator)
    context = torch.randn(batch, 32, 1024, generator=generator)
    return x.to(device, memory_format=torch.channels_last), context.to(device)


def plain_step(unet: Any, x: Tensor, context: Tensor) -> Step:
    """Return a step as diffusers' users call it; on CUDA, replayed as a graph."""
    x, context = x.to(unet.dtype, copy=True), context.to(unet.dtype)
    times = torch.tensor(TIMESTEPS, device=x.device)
    if not x.is_cuda:
        return lambda sample, i: unet(sample.to(x.dtype), times[i], context).sample.float()
    t, graph = times[:1].clone(), torch.cuda.CUDAGraph()
    unet(x, t, context)
    with torch.cuda.graph(graph):
        output = unet(x, t, context).sample

    def replay(sample: Tensor, i: int) -> Tensor:
        x.copy_(sample)
        t.copy_(times[i])
        graph.replay()
        return output.float()

    replay.reads = context  # the graph holds its address, and must keep it alive
    return replay


def pipeline_step(unet: Any, x: Tensor, context: Tensor) -> Step:
    """Return a step as the pipeline calls it."""
    denoiser = Denoiser(unet, TIMESTEPS, context, None)
    if not x.is_cuda:
        return denoiser
    with GraphKeeper().lend(denoiser, x) as replay:
        return replay


def whole_image(step: Step, x: Tensor, context: Tensor) -> None:
    ddim(step, x, [*map(Process().level, TIMESTEPS), CLEAN], lambda x, _: x)


@torch.no_grad()
def footprint(
    name: str, path: Path, device: torch.device, dtype: torch.dtype, side: int
) -> list[str]:
    held: list[Any] = []
    torch.zeros(1, device=device)

    def load() -> None:
        if name == BASELINE:
            held.append(plain_unet(path, device, dtype))
        else:
            held.append(aquarius.load_packed(path, name, device))

    loading = added_peak_mb(lambda: held.append(seconds(load)), device)
    unet, load_time = held
    x, context = (tensor.to(unet.dtype) for tensor in inputs(side, 1, device))
    stepping = added_peak_mb(lambda: unet(x, 500, context), device)
    resident = (
        sum(p.nbytes for p in unet.parameters()) if name == BASELINE else unet.resident_bytes()
    )
    return [name, f"{resident / 1e6:.1f}", f"{load_time:.1f}", f"{loading:.0f}", f"{stepping:.0f}"]


def speed_rows(
    models: dict[str, Any], x: Tensor, context: Tensor, options: argparse.Namespace
) -> Iterator[list[str]]:
    batch, side = len(x), 8 * x.shape[-1]
    steps, outputs, times = {}, {}, {}

    def first_call(name: str) -> None:
        outputs[name] = steps[name](x, 10)

    for name, unet in models.items():
        # On the CPU a single step is the plain call, with nothing computed ahead.
        make = pipeline_step if name in BACKENDS and x.is_cuda else plain_step
        try:
            steps[name] = make(unet, x, context)
            times[name] = seconds(partial(first_call, name))
        except RuntimeError as error:
            if name != PEER:
                raise
            print(f"{PEER} does not run here: {error}"[:200])
    # On the CPU the first call is the only one for a large batch, or for a much slower model.
    repeated = [name for name in times if x.is_cuda or times[name] < 2 * times[BASELINE]]
    if rounds := 50 if x.is_cuda else options.rounds // batch:
        times |= interleaved({n: partial(steps[n], x, 10) for n in repeated}, rounds, warm_up=0)
    images = {}
    if batch == 1 and side in options.image_sizes:
        steps |= {n: pipeline_step(models[n], x, context) for n in repeated if n in BACKENDS}
        loops = {name: partial(whole_image, steps[name], x, context) for name in repeated}
        images = interleaved(loops, 5 if x.is_cuda else 1, warm_up=0)
    for name, time in times.items():
        error = float((outputs[name] - outputs[BASELINE]).norm() / outputs[BASELINE].norm())
        step = [f"{time * 1e3:,.1f}", f"{times[BASELINE] / time:.2f}"]
        image = f"{images[name]:.3g}" if name in images else ""
        yield [f"{side}, {batch}", name, *step, image, f"{error:.2%}"]


def print_profile(unet: Any, x: Tensor, context: Tensor) -> None:
    step = pipeline_step(unet, x, context)
    step(x, 0)
    with torch.profiler.profile() as profile:
        step(x, 0)
    attribute = "self_device_time_total" if x.is_cuda else "self_cpu_time_total"
    costs = sorted(((getattr(e, attribute), e.key) for e in profile.key_averages()), reverse=True)
    total = sum(cost for cost, _ in costs)
    rows = ([key[:70], f"{cost / 1e3:.1f}", f"{cost / total:.0%}"] for cost, key in costs[:10])
    print_table([f"{unet.backend}, {8 * x.shape[-1]} px", "ms", "share"], rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backends", nargs="+", default=list(BACKENDS))
    parser.add_argument("--sizes", nargs="*", type=int, default=[256, 512])
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 4])
    parser.add_argument("--image-sizes", nargs="*", type=int, default=[256, 512], help="20 steps")
    parser.add_argument("--rounds", type=int, default=3, help="on a CPU, at batch 1")
    parser.add_argument("--profile", nargs="*", default=[], metavar="BACKEND")
    parser.add_argument("--no-memory", action="store_true")
    options = parser.parse_args()
    device, path = resolve_device(options.device), random_model_file()
    print(hardware(device), f"; the file has {path.stat().st_size / 1e6:.2f} MB", sep="")
    compact = path.with_suffix(".compact")
    ModelFile.read(path).compacted().write(compact)
    print(f"the compact file has {compact.stat().st_size / 1e6:.2f} MB")
    compact.unlink()

    dtype = fastest_plain_type(device)
    names = [n for n in options.backends if not BACKENDS[n].obstacle(device, fastest_dtype(device))]
    if not options.no_memory:
        header = ["", "weights, MB", "load, s", "peak of loading, MB", "a step adds, MB"]
        rows = (
            in_new_process(footprint, name, path, device, dtype, min(options.sizes))
            for name in [BASELINE, *names]
        )
        print_table(header, rows)
    models = {BASELINE: plain_unet(path, device, dtype)}
    models |= {name: aquarius.load_packed(path, name, device) for name in names}
    try:
        models[PEER] = torchao_unet(models[BASELINE])
    except ImportError:
        print("\ntorchao is not installed, and is left out")
    header = ["px, batch", "", "step, ms", "speed-up", "20 steps, s", "relative L2"]
    cases = (inputs(side, batch, device) for batch in options.batches for side in options.sizes)
    print_table(header, (row for case in cases for row in speed_rows(models, *case, options)))
    for name in options.profile:
        print_profile(models[name], *inputs(max(options.sizes), 1, device))


if __name__ == "__main__":
    main()
