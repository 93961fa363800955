"""A low-rank term beside a layer (LoRA; Hu et al., 2021). The layer's weights stay as they are."""

import threading
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

NAME = "low_rank"


class _Call(threading.local):
    scale = 1.0
    """A factor on every term, for the length of one call. Other threads do not see it."""


CALL = _Call()


class LowRank(nn.Module):
    """up(down(x)). For a convolution, `down` has the layer's geometry, and `up` is 1 x 1."""

    down: Tensor
    up: Tensor

    def __init__(self, layer: Any, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.is_conv = down.ndim == 4
        self.geometry = (layer.stride, layer.padding, layer.dilation) if self.is_conv else ()
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_conv:
            return self.on_pixels(x)
        return F.linear(F.linear(x, self.down) * CALL.scale, self.up)

    def on_pixels(self, x: Tensor) -> Tensor:
        """Return the term for `x` [B, C, H, W], whose pixels are a Linear's tokens."""
        factors = (w.to(x.dtype) for w in (self.down, self.up))  # a fused block is float32 inside
        down, up = (w if self.is_conv else w[..., None, None] for w in factors)
        return F.conv2d(F.conv2d(x, down, None, *self.geometry) * CALL.scale, up)


def attach(layer: nn.Module, down: Tensor, up: Tensor) -> None:
    """A packed layer adds the term itself. Torch's own get a hook, which runs before a user's."""
    layer.add_module(NAME, LowRank(layer, down, up))
    if isinstance(layer, nn.Linear | nn.Conv2d):
        layer.register_forward_hook(_add, prepend=True)


def detach_all(model: nn.Module) -> None:
    for layer in list(model.modules()):
        if isinstance(layer._modules.get(NAME), LowRank):
            delattr(layer, NAME)
            for key in [key for key, hook in layer._forward_hooks.items() if hook is _add]:
                del layer._forward_hooks[key]


def _add(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + getattr(layer, NAME)(args[0])
