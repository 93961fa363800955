"""Linear and Conv2d layers that train with low-bit weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit import scales
from discreta.aquarius.lowbit.quantizer import (
    Quantized,
    Quantizer,
    quantized_together,
    straight_through,
)

Layer = nn.Linear | nn.Conv2d


class LowBit(nn.Module):
    """`weight` is the latent, full-precision weight; each call uses its quantized form."""

    weight: Tensor
    quantizer: Quantizer

    def quantized(self) -> Quantized:
        return self.quantizer.quantize(*(getattr(self, name) for name in self.quantizer.reads))

    def low_bit_weight(self) -> Tensor:
        return self.quantizer.fake_quantize(*[getattr(self, name) for name in self.quantizer.reads])


class LowBitLinear(nn.Linear, LowBit):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.low_bit_weight(), self.bias)


class LowBitConv2d(nn.Conv2d, LowBit):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.low_bit_weight(), self.bias)


class Projection(nn.Linear):
    """A Linear without a bias, whose weight is its parent's parameter `<name>_weight`.

    That is how `nn.MultiheadAttention` keeps its projections, whose names must not change.
    """

    def __init__(self, parent: nn.Module, name: str) -> None:
        nn.Module.__init__(self)
        self._held = parent._parameters
        self._key = f"{name}_weight"
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", None)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self._held[self._key]

    def release(self) -> None:
        """Take the weight from the parent, once a packed layer stands in for this one."""
        self._held[self._key] = None


class LowBitProjection(Projection, LowBitLinear):  # type: ignore[override]
    pass


LOW_BIT_FORMS = {Projection: LowBitProjection, nn.Linear: LowBitLinear, nn.Conv2d: LowBitConv2d}


def key_of(name: str, layer: nn.Module, parameter: str = "weight") -> str:
    """Return the key that a parameter of the layer `name` has in its model's state dict."""
    is_parent_s = isinstance(layer, Projection) and parameter == "weight"
    return f"{name}_weight" if is_parent_s else f"{name}.{parameter}"


def weight_layers(model: nn.Module) -> dict[str, Layer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Layer)}


def low_bit_layers(model: nn.Module) -> dict[str, LowBit]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LowBit)}


@torch.no_grad()
def learn_scales(model: nn.Module) -> None:
    """Make the scales of each low-bit layer parameters. The model computes what it did before."""
    for layer in low_bit_layers(model).values():
        weight, log_scales = scales.as_learned(layer.quantized(), layer.quantizer.mode)
        layer.quantizer = scales.LearnedScales(layer.quantizer.mode, layer.quantizer.group_size)
        layer.weight.copy_(weight)
        layer.register_parameter(scales.LOG_SCALES, nn.Parameter(log_scales))


@dataclass(frozen=True)
class _Ahead(Quantizer):
    value: Tensor

    def fake_quantize(self, weight: Tensor, *learned: Tensor) -> Tensor:
        return straight_through(weight, self.value)


@contextmanager
def quantized_ahead(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Quantize many layers at once, for passes between which the weights do not change.

    Layer by layer, quantizing takes more operations than the rest of a forward pass, and on a GPU
    each costs a launch. The gradients still arrive layer by layer, so DDP can send them early.
    """
    own = {
        layer: layer.quantizer
        for layer in low_bit_layers(model).values()
        if type(layer.quantizer) is Quantizer
        and not layer.weight.numel() % layer.quantizer.group_size
        and not hasattr(layer.weight, "device_mesh")  # a sharded one is whole only in its pass
    }
    try:
        for run in list(_runs(list(own))):
            kind = own[run[0]].mode, own[run[0]].group_size
            values = quantized_together([layer.weight for layer in run], *kind, dtype)
            for layer, value in zip(run, values, strict=True):
                layer.quantizer = _Ahead(*kind, value)
        yield
    finally:
        for layer, quantizer in own.items():
            layer.quantizer = quantizer


def _runs(layers: list[LowBit]) -> Iterator[list[LowBit]]:
    """Yield neighbours of one kind, as many as fit a CPU's cache or a bounded buffer on a GPU."""
    for _, alike in groupby(layers, lambda layer: layer.quantizer):
        run, size = [], 0
        for layer in alike:
            run.append(layer)
            size += layer.weight.numel()
            if size >= (2**17 if layer.weight.is_cpu else 2**25):
                yield run
                run, size = [], 0
        if run:
            yield run


def swap_layers(layers: Iterable[Layer], quantizer: Quantizer) -> None:
    """Make `layers` low-bit, in place, with the same parameters."""
    for layer in layers:
        layer.__class__ = next(new for old, new in LOW_BIT_FORMS.items() if isinstance(layer, old))
        layer._parameters.pop(scales.LOG_SCALES, None)
        vars(layer)["quantizer"] = quantizer


def restore_layers(layers: Iterable[nn.Module]) -> None:
    """Make low-bit `layers` plain again, so that they compute with their latent weights."""
    for layer in layers:
        layer.__class__ = next(old for old in LOW_BIT_FORMS if isinstance(layer, old))
        del layer.quantizer
