"""What the layers of every backend have in common."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.layers import Layer


class PackedLayer(nn.Module):
    """A stand-in for a Linear or a Conv2d, which keeps its geometry and its bias."""

    is_detour = False
    """Whether this layer stands in for one whose shape the chosen backend cannot take."""
    opaque_bytes = 0
    """The size of weights that are held outside parameters and buffers."""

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

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight.to(x.dtype))


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
