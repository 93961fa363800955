"""A CUDA device for machines that have none. docs/gpu.md says what it shows, and what it cannot.

Its tensors are torch's own, with the device `cuda` and data in the host's memory. Only the kernels
are replaced, in torch's dispatcher, so autograd, autocast and all that lies above them run CUDA's
paths, in every thread.

    memory.py      a device tensor, and the CPU tensor that shares its data
    kernels.py     the checks that CUDA makes, and then the CPU's kernel
    stand_ins.py   the kernels that differ from the CPU's
    launches.py    Triton's kernels, in its interpreter
    generators.py  random numbers
    graphs.py      capture and replay
    runtime.py     what torch would ask the driver
    startup/       on PYTHONPATH, gives a new process the device
"""

import os
from functools import cache
from pathlib import Path

STARTUP = str(Path(__file__).with_name("startup"))


def obstacle():
    """Return why this torch cannot have the device, or None."""
    from simulated_cuda import runtime

    return runtime.obstacle()


@cache
def install():
    """Give the device to this process and to those that it starts. This cannot be undone."""
    from simulated_cuda import generators, graphs, kernels, launches, runtime

    for part in (runtime, generators, graphs, kernels, launches):
        part.install()
    paths = [STARTUP, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))


def is_installed():
    return install.cache_info().currsize > 0
