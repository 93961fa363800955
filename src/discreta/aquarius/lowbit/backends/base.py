"""What the layers of every backend have in common."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends import low_rank
from discreta.aquarius.lowbit.backends.swaps import unswapped
from discreta.aquarius.lowbit.layers import Layer
from discreta.errors import DiscretaError


class PackedLayer(nn.Module):
    """A stand-in for a Linear or a Conv2d, which keeps its geometry and its bias."""

    is_detour = False
    """Whether this layer stands in for one whose shape the chosen backend cannot take."""
    opaque_bytes = 0
    """The size of weights that are held outside parameters and buffers."""
    keeps_layout = False
    """Whether a contiguous input gives a contiguous output, as code that calls `.view` needs."""
    kernel_dtype: torch.dtype | None = None
    """The type that `compute` needs, if it calls a kernel that autocast does not know."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.shape, self.bias = layer.weight.shape, layer.bias
        self.is_conv = isinstance(layer, nn.Conv2d)
        if isinstance(layer, nn.Conv2d):
            self.stride, self.dilation = list(layer.stride), list(layer.dilation)
            self.padding = list(layer._reversed_padding_repeated_twice[::-2])  # of "same" too
            self.in_channels, self.out_channels = layer.in_channels, layer.out_channels
            self.kernel_size = layer.kernel_size
        else:
            self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, input: Tensor) -> Tensor:
        output = self._on_kernel(input) if self.kernel_dtype else self.compute(input)
        if (term := self._modules.get(low_rank.NAME)) is not None:
            output = output + term(input)
        return output.contiguous() if self.keeps_layout and input.is_contiguous() else output

    def _on_kernel(self, x: Tensor) -> Tensor:
        with unswapped():
            device = x.device.type
            if x.is_meta or not torch.is_autocast_enabled(device):
                return self.compute(x)
            with torch.autocast(device, enabled=False):
                output = self.compute(x.to(self.kernel_dtype))
            return output.to(torch.get_autocast_dtype(device))

    def compute(self, x: Tensor) -> Tensor:
        """Return the product of `x` with the layer's own weights, plus its bias."""
        raise NotImplementedError

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Apply the layer with a dense `weight`."""
        if self.is_conv:
            return F.conv2d(x, weight, self.bias, self.stride, self.padding, self.dilation)
        return F.linear(x, weight, self.bias)

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.shape))


class HalfLayer(PackedLayer):
    """An unquantized layer. Its weight stays in 16 bits, even if the model computes in 32."""

    weight: Tensor

    def __init__(self, layer: Layer, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__(layer)
        kept = weight if dtype == torch.float32 else weight.to(dtype)
        self.register_buffer("weight", channels_last(kept))

    def compute(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight.to(x.dtype))


class NoDenseWeightError(DiscretaError, AttributeError):
    """Code has asked for the values of a weight that is packed."""


@dataclass(frozen=True)
class WeightOutline:
    """What other code may still ask of a weight that is packed. For more, it gets the reason."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size

    def __getattr__(self, name: str) -> NoReturn:
        raise _no_dense_weight(f"weight.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise _no_dense_weight(function.__name__)


def _no_dense_weight(use: str) -> NoDenseWeightError:
    return NoDenseWeightError(
        f"`{use}` needs a dense weight, and this layer's is packed; load the model with "
        "backend='dense'"
    )


def output_side(side: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    """Return the length of a convolution's output along one axis."""
    return (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
