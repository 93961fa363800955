"""Compile every Triton kernel for three generations of GPU, and fail if one spills registers.

No GPU is needed. Real layers make the launches, so each kernel is specialised as in use.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from discreta.aquarius.lowbit import backends
from discreta.aquarius.lowbit.backends import unpack_cuda, w2a8, w2a8_cuda
from discreta.aquarius.lowbit.quantizer import quantize

ARCHITECTURES = (80, 89, 90)
CASES = [
    (nn.Linear(3072, 1024, bias=False), (1, 128, 3072), torch.bfloat16),
    (nn.Conv2d(256, 256, 3, padding=1), (1, 256, 16, 16), torch.float16),
    (nn.Conv2d(48, 20, 3, stride=2), (1, 48, 9, 9), torch.float32),
]


def compiled_for(architecture: int) -> list[triton.compiler.CompiledKernel]:
    """Return the kernels that the layers would launch on such a GPU."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels = []
    JITFunction.__getitem__ = lambda self, grid: (
        lambda *values, **options: kernels.append(self.warmup(*values, grid=grid, **options))
    )
    for layer, shape, dtype in CASES:
        weight = quantize(layer.weight)
        unpack_cuda.CudaUnpackLayer(layer, weight).expand(dtype)
        w2a8.build(layer.to(dtype), weight, dtype)(torch.zeros(shape, dtype=dtype))
    return kernels


def resources(kernel: triton.compiler.CompiledKernel) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


@torch.no_grad()
def main() -> None:
    w2a8._expand, w2a8._rounded, w2a8._scaled = (
        w2a8_cuda.expand,
        w2a8_cuda.rounded,
        w2a8_cuda.scaled,
    )
    sources = [file.read_text() for file in Path(backends.__file__).parent.glob("*.py")]
    launches = sum(source.count("[grid](") for source in sources)
    faults = []
    for architecture in ARCHITECTURES:
        kernels = compiled_for(architecture)
        if len(kernels) != launches * len(CASES):
            faults.append(f"the source launches {launches} kernels, and some were not compiled")
        for kernel in kernels:
            used = resources(kernel)
            line = f"sm_{architecture} {kernel.name}: {used['REG']} registers"
            print(line)
            if spilled := used["STACK"] + used["LOCAL"]:
                faults.append(f"{line}, and {spilled} bytes spill")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
