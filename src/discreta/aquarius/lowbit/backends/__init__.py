"""Backends: ways to run the same packed layers. A new one is a module, and a line here.

It imports `lowbit` alone, and knows nothing of configs, runs or the terminal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from discreta.aquarius.lowbit.backends import dense, int4, int8, native, unpack
from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized, quantize
from discreta.devices import PRECISIONS, fastest_dtype
from discreta.errors import DiscretaError, first_line


@dataclass(frozen=True)
class Backend:
    obstacle: Callable[[torch.device, torch.dtype], str | None]
    """Returns why the backend cannot run so, or None if it can."""
    build: Callable[[Layer, Quantized, torch.dtype], PackedLayer]
    """Returns a stand-in for a layer on the weight's device, with the layer's own bias."""
    dtype: torch.dtype | None = None
    """The type that it is fastest in, if that is not the device's."""
    fuse: Callable[[nn.Module], None] | None = None
    """Replaces whole blocks of a model whose layers are built, or of the VAE that goes with it."""
    unfuse: Callable[[nn.Module], None] | None = None
    """Puts the stock blocks back."""
    advice: str = ""
    """What to try if its kernel fails."""


BACKENDS = {
    "dense": Backend(dense.obstacle, dense.build),
    # On the CPU as well, the int4 kernel is vectorised for bfloat16 alone.
    "int4": Backend(int4.obstacle, int4.build, torch.bfloat16),
    "int8": Backend(int8.obstacle, int8.build),
    "native": Backend(
        native.obstacle,
        native.build,
        torch.float32,
        native.fuse,
        native.unfuse,
        advice="install Discreta again on this machine",
    ),
    "unpack": Backend(
        unpack.obstacle,
        unpack.build,
        advice="on CUDA, Triton needs Python's headers, such as Debian's python3-dev",
    ),
}
_PREFERRED = ("native", "int8", "unpack", "dense")


@dataclass(frozen=True)
class Choice:
    name: str
    dtype: torch.dtype
    remark: str | None = None
    """Why "auto" did not take the backend that this device would run best."""


def choose(
    name: str,
    mode: str,
    device: torch.device,
    dtype: torch.dtype | None,
    usual: torch.dtype | None = None,
) -> Choice:
    """Return the backend to use and the type to compute in, or raise if it cannot run.

    Without `dtype`, that is the backend's own type, or else `usual`, or else the device's fastest.
    """
    if name != "auto" and name not in BACKENDS:
        raise DiscretaError(f"unknown backend '{name}'; choose auto, {', '.join(BACKENDS)}")
    if dtype and dtype not in PRECISIONS.values():
        raise DiscretaError(f"a packed model computes in float32, bfloat16 or float16, not {dtype}")

    def type_of(key: str) -> torch.dtype:
        return dtype or BACKENDS[key].dtype or usual or fastest_dtype(device)

    @cache
    def obstacle(key: str) -> str | None:
        if mode == "float" and key != "dense":
            return "the model's weights are not low-bit"
        return None if key == "dense" else _failure(BACKENDS[key], device, type_of(key))

    def drawback(key: str) -> str | None:
        return obstacle(key) or (native.drawback() if key == "native" else None)

    if name != "auto" and not obstacle(name):
        return Choice(name, type_of(name))
    best = next(key for key in _PREFERRED if not drawback(key))
    if name != "auto":
        raise DiscretaError(
            f"the {name} backend cannot run on {device}: {obstacle(name)}; use '{best}'"
        )
    ideal = "dense" if mode == "float" else "native" if device.type == "cpu" else "unpack"
    return Choice(best, type_of(best), None if best == ideal else f"not {ideal}: {drawback(ideal)}")


def _failure(backend: Backend, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why a backend cannot run. Only a trial shows that a kernel loads and builds."""
    try:
        obstacle = backend.obstacle(device, dtype)
        if obstacle is None and device.type in ("cpu", "cuda"):  # elsewhere none has a kernel
            weight = quantize(torch.ones(16, 128, device=device))
            layer = backend.build(nn.Linear(128, 16, bias=False, device="meta"), weight, dtype)
            layer.compute(torch.ones(1, 128, dtype=dtype, device=device))
    except DiscretaError:
        raise
    except Exception as error:  # loaders and compilers raise errors of many families
        advice = f"; {backend.advice}" if backend.advice else ""
        return f"its kernel fails here ({first_line(error)}){advice}"
    return obstacle
