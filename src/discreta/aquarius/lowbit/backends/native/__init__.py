"""`native`: our own CPU kernel, which multiplies two-bit weights with 8-bit activations.

`csrc/` has the C++, and `compiler.py` compiles it. The other modules check what is passed to it.
"""

import torch
from torch import nn

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.native import half, library, stand_ins  # noqa: F401
from discreta.aquarius.lowbit.backends.native.layer import NativeLayer
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the backend cannot run so, or None if it can."""
    if device.type != "cpu":
        return "its kernel is for the CPU"
    if dtype != torch.float32:
        return "between its integer products it computes in float32 alone"
    return library.obstacle()


def drawback() -> str | None:
    """Return why the backend, although it runs, would not be the fastest."""
    is_slow = library.load().path == "portable"
    return "only its portable path runs here, which is slow" if is_slow else None


def build(layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    """Return a stand-in for a layer on the weight's device, with the layer's own bias."""
    return NativeLayer(layer, weight, library.load())


def fuse(model: nn.Module) -> None:
    """Replace whole blocks of a model whose layers are built, or of the VAE that goes with it."""
    stand_ins.swap_blocks(model, *stand_ins.StandIn.__subclasses__())
