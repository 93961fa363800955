"""`native`: our own CPU kernel, which multiplies two-bit weights with 8-bit activations.

`csrc/` has the C++, and `compiler.py` compiles it. The other modules check what is passed to it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.native import library, stand_ins
from discreta.aquarius.lowbit.backends.native.attention import swapped_attention
from discreta.aquarius.lowbit.backends.native.floats import swapped_convolution
from discreta.aquarius.lowbit.backends.native.layer import NativeLayer
from discreta.aquarius.lowbit.backends.native.rows import swapped_linear
from discreta.aquarius.lowbit.backends.swaps import doubled
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized

SWAPS = {
    F.scaled_dot_product_attention: swapped_attention,
    F.interpolate: doubled,
    F.linear: swapped_linear,
    F.conv2d: swapped_convolution,
}
# The mean size of layer from which the kernel pays. A convolution's weights meet more columns.
_LEAST_WITH_CONVOLUTIONS = 2**15
_LEAST_WITHOUT = 2**17


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the backend cannot run so, or None if it can."""
    if device.type != "cpu":
        return "its kernel is for the CPU"
    return library.obstacle()


def is_vectorised() -> bool:
    return library.load().path != "portable"


def drawback(layers: Sequence[torch.Size], dtype: torch.dtype) -> str | None:
    """Return why `dense` would be faster in `dtype`, for weights of these shapes."""
    if not is_vectorised():
        return "only its portable path runs here, which is slow"
    has_tiles = (
        dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
    )
    if has_tiles and "amx" not in library.available_paths():
        return "torch can use this CPU's AMX, and the kernel cannot; it needs g++ 11 or clang++ 12"
    if _are_too_small(layers):
        return "for layers this small, calling its kernel costs more than it saves"
    return None


def is_tiny_unet(layers: Sequence[torch.Size]) -> bool:
    return _has_convolutions(layers) and _are_too_small(layers)


def _has_convolutions(layers: Sequence[torch.Size]) -> bool:
    return any(len(shape) > 2 for shape in layers)


def _are_too_small(layers: Sequence[torch.Size]) -> bool:
    least = _LEAST_WITH_CONVOLUTIONS if _has_convolutions(layers) else _LEAST_WITHOUT
    return sum(shape.numel() for shape in layers) < least * len(layers)


def build(layer: Layer, weight: Quantized, dtype: torch.dtype) -> PackedLayer:
    """Return a stand-in for a layer on the weight's device, with the layer's own bias."""
    return NativeLayer(layer, weight, library.load())


def fuse(model: nn.Module) -> None:
    """Replace whole blocks of a model whose layers are built, or of the VAE that goes with it."""
    stand_ins.swap_blocks(model, *stand_ins.StandIn.__subclasses__())
