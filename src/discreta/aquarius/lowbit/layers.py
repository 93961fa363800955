"""Linear and Conv2d layers that train with low-bit weights."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.quantizer import fake_quantize

Layer = nn.Linear | nn.Conv2d


class LowBit(nn.Module):
    """`weight` is the latent, full-precision weight; each call uses its quantized form."""

    weight: Tensor
    mode: str
    group_size: int

    def low_bit_weight(self) -> Tensor:
        return fake_quantize(self.weight, self.mode, self.group_size)


class LowBitLinear(nn.Linear, LowBit):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.low_bit_weight(), self.bias)


class LowBitConv2d(nn.Conv2d, LowBit):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.low_bit_weight(), self.bias)


def weight_layers(model: nn.Module) -> dict[str, Layer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Layer)}


def low_bit_layers(model: nn.Module) -> dict[str, LowBit]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LowBit)}


def make_low_bit(model: nn.Module, layers: Mapping[str, Layer], mode: str, group_size: int) -> None:
    """Swap `layers` of the model for low-bit ones, with the same names and parameters."""
    for name, layer in layers.items():
        swapped = _empty_like(layer).train(layer.training)
        swapped.weight, swapped.bias = layer.weight, layer.bias
        swapped.mode, swapped.group_size = mode, group_size
        model.set_submodule(name, swapped)


def _empty_like(layer: Layer) -> LowBitLinear | LowBitConv2d:
    if isinstance(layer, nn.Linear):
        return LowBitLinear(layer.in_features, layer.out_features, device="meta")
    keys = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    geometry = {key: getattr(layer, key) for key in (*keys, "padding_mode")}
    return LowBitConv2d(**geometry, device="meta")
