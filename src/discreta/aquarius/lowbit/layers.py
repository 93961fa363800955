"""Linear and Conv2d layers that train with low-bit weights, and where they go in a UNet."""

import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.quantizer import fake_quantize

Layer = nn.Linear | nn.Conv2d
TIME_PATH = {"time_embedding", "time_emb_proj"}
_UNQUANTIZED = {"conv_in", "conv_out", *TIME_PATH}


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


def is_quantized(layer_name: str) -> bool:
    return _UNQUANTIZED.isdisjoint(layer_name.split("."))


def make_low_bit(model: nn.Module, mode: str, group_size: int) -> None:
    """Turn the model's layers into low-bit ones in place. Names and weights stay."""
    for name, layer in weight_layers(model).items():
        if is_quantized(name):
            layer.__class__ = LowBitLinear if isinstance(layer, nn.Linear) else LowBitConv2d
            vars(layer).update(mode=mode, group_size=group_size)
