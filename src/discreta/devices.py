"""Choosing a device, and the precision that suits it."""

from contextlib import AbstractContextManager

import torch

from discreta.errors import DiscretaError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device, or for "auto" the first of CUDA, MPS and the CPU."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, _, index = str(name).partition(":")
    if kind not in available or (index and not index.isdigit()):
        raise DiscretaError(f"unknown device '{name}'; choose auto, cpu, cuda, cuda:N or mps")
    if not available[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise DiscretaError(
            f"device '{name}' is not available to torch {torch.__version__} on this machine; "
            "use the device auto or cpu, or check the driver and the torch build"
        )
    if kind == "cuda":
        return torch.device(kind, int(index) if index else torch.cuda.current_device())
    return torch.device(kind, 0) if kind == "mps" else torch.device(kind)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the float type that `device` multiplies fastest.

    A CPU without bf16 instructions emulates them, several times slower than fp32.
    """
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def autocast_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the type for mixed precision. "auto" lowers it on CUDA alone."""
    if precision != "auto":
        return PRECISIONS[precision]
    return fastest_dtype(device) if device.type == "cuda" else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled)


def frozen_dtype(device: torch.device) -> torch.dtype:
    """Return the type for a pretrained encoder. Never fp16, in which VAEs can overflow."""
    return torch.bfloat16 if autocast_dtype(device) == torch.bfloat16 else torch.float32
