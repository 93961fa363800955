"""Backends: ways to run the same packed layers. A new one is a module, and a line in the table."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from discreta.aquarius.lowbit.backend_table import BACKENDS, CHOICES, Backend
from discreta.aquarius.lowbit.quantizer import quantize
from discreta.devices import PRECISIONS, fastest_dtype
from discreta.errors import DiscretaError, first_line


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
    if name not in CHOICES:
        raise DiscretaError(f"unknown backend '{name}'; choose {', '.join(CHOICES)}")
    if dtype and dtype not in PRECISIONS.values():
        raise DiscretaError(f"a packed model computes in float32, bfloat16 or float16, not {dtype}")

    def type_of(key: str) -> torch.dtype:
        own = BACKENDS[key].dtype
        return dtype or (getattr(torch, own) if own else usual or fastest_dtype(device))

    @cache
    def obstacle(key: str) -> str | None:
        if mode == "float" and key != "dense":
            return "the model's weights are not low-bit"
        return None if key == "dense" else _failure(BACKENDS[key], device, type_of(key))

    def drawback(key: str) -> str | None:
        return obstacle(key) or getattr(BACKENDS[key].module, "drawback", lambda: None)()

    if name != "auto" and not obstacle(name):
        return Choice(name, type_of(name))
    best = next(key for key in BACKENDS if not drawback(key))
    if name != "auto":
        raise DiscretaError(
            f"the {name} backend cannot run on {device}: {obstacle(name)}; use '{best}'"
        )
    ideal = "dense" if mode == "float" else _two_bit(device)[0]
    return Choice(best, type_of(best), None if best == ideal else f"not {ideal}: {drawback(ideal)}")


def for_low_memory(device: torch.device) -> str:
    """Return "auto" if that keeps the weights at two bits, and otherwise a backend that does."""
    usual = choose("auto", "ternary", device, None).name
    return "auto" if BACKENDS[usual].two_bit else _two_bit(device)[-1]


def _two_bit(device: torch.device) -> list[str]:
    fitting = (found for found in BACKENDS.values() if device.type == "cpu" or not found.cpu_only)
    return [backend.name for backend in fitting if backend.two_bit]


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
