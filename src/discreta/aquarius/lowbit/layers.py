"""Linear and Conv2d layers that train with low-bit weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit import scales
from discreta.aquarius.lowbit.quantizer import (
    Quantized,
    fake_quantize,
    quantize,
    quantized_together,
    straight_through,
)

Layer = nn.Linear | nn.Conv2d


class LowBit(nn.Module):
    """`weight` is the latent, full-precision weight; each call uses its quantized form."""

    weight: Tensor
    mode: str
    group_size: int
    ahead: Tensor | None = None
    """The quantized weight, inside `quantized_ahead`."""

    @property
    def learned(self) -> Tensor | None:
        """The logarithms of the scales, after `learn_scales`."""
        return self._parameters.get(scales.LOG_SCALES)

    def quantized(self) -> Quantized:
        if self.learned is not None:
            return scales.with_scales(self.weight, self.learned, self.mode, self.group_size)
        return quantize(self.weight, self.mode, self.group_size)

    def low_bit_weight(self) -> Tensor:
        if self.learned is not None:
            return scales.Scaled.apply(self.weight, self.learned, self.mode, self.group_size)
        if self.ahead is not None:
            return straight_through(self.weight, self.ahead)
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


@torch.no_grad()
def learn_scales(model: nn.Module) -> None:
    """Make the scales of each low-bit layer parameters. The model computes what it did before."""
    for layer in low_bit_layers(model).values():
        weight, log_scales = scales.as_learned(layer.quantized(), layer.mode)
        layer.weight.copy_(weight)
        layer.register_parameter(scales.LOG_SCALES, nn.Parameter(log_scales))


@contextmanager
def quantized_ahead(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Quantize many layers at once, for passes between which the weights do not change.

    Layer by layer, quantizing takes more operations than the rest of a forward pass, and on a GPU
    each costs a launch. The gradients still arrive layer by layer, so DDP can send them early.
    """
    layers = [
        layer
        for layer in low_bit_layers(model).values()
        if layer.learned is None and not layer.weight.numel() % layer.group_size
    ]
    try:
        for run in _runs(layers):
            weights, first = [layer.weight for layer in run], run[0]
            values = quantized_together(weights, first.mode, first.group_size, dtype)
            for layer, value in zip(run, values, strict=True):
                layer.ahead = value
        yield
    finally:
        for layer in layers:
            layer.ahead = None


def _runs(layers: list[LowBit]) -> Iterator[list[LowBit]]:
    """Yield neighbours of one kind, as many as fit a CPU's cache or a bounded buffer on a GPU."""
    for _, alike in groupby(layers, lambda layer: (layer.mode, layer.group_size)):
        run, size = [], 0
        for layer in alike:
            run.append(layer)
            size += layer.weight.numel()
            if size >= (2**17 if layer.weight.is_cpu else 2**25):
                yield run
                run, size = [], 0
        if run:
            yield run


def swap_layers(model: nn.Module, layers: Mapping[str, Layer], mode: str, group_size: int) -> None:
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
