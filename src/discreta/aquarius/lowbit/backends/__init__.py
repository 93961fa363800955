"""Backends: ways to run the same packed layers. A new one is a module, and a line in the table."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from discreta.aquarius.lowbit.backend_table import BACKENDS, CHOICES, Backend
from discreta.aquarius.lowbit.quantizer import quantize
from discreta.devices import PRECISIONS, fastest_dtype
from discreta.errors import DiscretaError, first_line

_DENSE_SHARE = 1 / 3  # of a device's memory; the rest is for encoders and activations
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Choice:
    name: str
    dtype: torch.dtype
    remark: str | None = None
    """Why "auto" did not take the backend that is usually the fastest on this device."""


def choose(
    name: str,
    mode: str,
    device: torch.device,
    dtype: torch.dtype | None,
    usual: torch.dtype | None = None,
    layers: Sequence[torch.Size] = (),
) -> Choice:
    """Return the backend to use and the type to compute in, or raise if it cannot run.

    Without `dtype`, that is the backend's own type, or else `usual`, or else the device's fastest.
    `layers` has the shape of each low-bit layer's weight. "auto" times nothing and never looks
    at the memory that is free, so on one machine it always makes the same choice for a model.
    """
    if name not in CHOICES:
        raise DiscretaError(f"unknown backend '{name}'; choose {', '.join(CHOICES)}")
    if dtype and dtype not in PRECISIONS.values():
        raise DiscretaError(f"a packed model computes in float32, bfloat16 or float16, not {dtype}")

    def type_of(key: str) -> torch.dtype:
        own = BACKENDS[key].dtype
        return dtype or (getattr(torch, own) if own else usual or fastest_dtype(device))

    def obstacle(key: str) -> str | None:
        if mode == "float" and key != "dense":
            return "the model's weights are not low-bit"
        return None if key == "dense" else _failure(BACKENDS[key], device, type_of(key))

    def automatic() -> tuple[str, str | None]:
        if mode == "float":
            return "dense", None
        remark = None
        if device.type == "cpu":
            native = BACKENDS["native"].module
            reason = obstacle("native") or native.drawback(layers, type_of("dense"))
            if reason is None:
                return "native", None
            remark = f"not native: {reason}"
        needed = sum(shape.numel() for shape in layers) * type_of("dense").itemsize
        if not needed or needed <= _DENSE_SHARE * total_memory(device):
            return "dense", remark
        small = for_low_memory(device)
        if reason := obstacle(small):
            return "dense", f"not {small}: {reason}"
        crowded = f"not dense: its {needed / 1e9:.1f} GB are over a third of the memory"
        return small, f"{remark}; {crowded}" if remark and small != "native" else crowded

    if name == "auto":
        best, remark = automatic()
        return Choice(best, type_of(best), remark)
    if reason := obstacle(name):
        raise DiscretaError(
            f"the {name} backend cannot run on {device}: {reason}; use '{automatic()[0]}'"
        )
    return Choice(name, type_of(name))


def for_low_memory(device: torch.device) -> str:
    """Return the fastest of the backends that keep the weights at two bits."""
    native = BACKENDS["native"]
    is_fast = not _failure(native, device, torch.float32) and native.module.is_vectorised()
    return "native" if is_fast else "unpack"


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    limits = (file.read_text().strip() for file in map(Path, _CONTAINER_LIMITS) if file.exists())
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit != "max")])


def _failure(backend: Backend, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why a backend cannot run. Only a trial shows that a kernel loads and builds."""
    try:
        obstacle = backend.module.obstacle(device, dtype)
        if obstacle is None and device.type in ("cpu", "cuda"):  # elsewhere none has a kernel
            weight = quantize(torch.ones(16, 128, device=device))
            plain = nn.Linear(128, 16, bias=False, device="meta")
            layer = backend.module.build(plain, weight, dtype)
            layer.compute(torch.ones(1, 128, dtype=dtype, device=device))
    except DiscretaError:
        raise
    except Exception as error:  # loaders and compilers raise errors of many families
        advice = f"; {backend.advice}" if backend.advice else ""
        return f"its kernel fails here ({first_line(error)}){advice}"
    return obstacle
