"""`dense`: every weight expanded once, at load. The reference for the other backends."""

import torch
from torch import Tensor

from discreta.aquarius.lowbit.backends.base import PackedLayer, channels_last
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized


class DenseLayer(PackedLayer):
    weight: Tensor

    def __init__(self, layer: Layer, weight: Quantized, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.register_buffer("weight", channels_last(weight.dequantize(dtype)))

    def compute(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


build = DenseLayer
