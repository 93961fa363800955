"""Backends: ways to run the same packed layers. A new one is a module, and a line here.

It imports `lowbit` alone, and knows nothing of configs, runs or the terminal.
"""

from typing import Protocol

import torch

from discreta.aquarius.backends import dense, int4, int8, unpack
from discreta.aquarius.backends.base import PackedLayer
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized
from discreta.devices import PRECISIONS, fastest_dtype
from discreta.errors import DiscretaError


class Backend(Protocol):
    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Return why the backend cannot run so, or None if it can."""

    def build(self, layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
        """Return a stand-in for `layer` on the weight's device, with `layer`'s own bias."""


BACKENDS: dict[str, Backend] = {"dense": dense, "int4": int4, "int8": int8, "unpack": unpack}
_PREFERRED = ("int8", "unpack", "dense")


def choose(
    name: str, mode: str, device: torch.device, dtype: torch.dtype | None
) -> tuple[str, torch.dtype]:
    """Return the backend to use and the type to compute in, or raise if it cannot run."""
    if name != "auto" and name not in BACKENDS:
        raise DiscretaError(f"unknown backend '{name}'; choose auto, {', '.join(BACKENDS)}")
    # On the CPU as well, the int4 kernel is vectorised for bfloat16 alone.
    dtype = dtype or (torch.bfloat16 if name == "int4" else fastest_dtype(device))
    if dtype not in PRECISIONS.values():
        raise DiscretaError(f"a packed model computes in float32, bfloat16 or float16, not {dtype}")
    obstacles = {key: backend.obstacle(device, dtype) for key, backend in BACKENDS.items()}
    if mode == "float":
        obstacles = dict.fromkeys(BACKENDS, "the model's weights are not low-bit")
        obstacles["dense"] = None
    best = next(key for key in _PREFERRED if obstacles[key] is None)
    if name != "auto" and obstacles[name]:
        raise DiscretaError(
            f"the {name} backend cannot run on {device}: {obstacles[name]}; use '{best}'"
        )
    return best if name == "auto" else name, dtype
