"""Rounding a trained model layer by layer, so that each layer makes up for those before it.

One pass carries the calibration inputs twice: through the original, and through the rounded model.
Each layer is refitted to give the original's outputs from the rounded model's inputs. Then it is
rounded so as to keep those outputs, and not its weights, near.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.fitting import rounded, rounded_for
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized

_MOST_ROWS = 2**14
_DAMPING = 0.003
_DAMPING_WHEN_SCARCE = 0.1


@torch.no_grad()
def round_in_order(
    layers: Mapping[str, Layer],
    low_bit: Collection[str],
    run_twice: Callable[[], object],
    mode: str,
    group_size: int,
    after_layer: Callable[[], object] = lambda: None,
) -> dict[str, Quantized]:
    """Refit all `layers` in place, round those named in `low_bit`, and return their weights.

    `run_twice` calls the model once, on a batch whose second half repeats its first.
    """
    results: dict[str, Quantized] = {}

    def forward(name: str, layer: Layer, x: Tensor) -> Tensor:
        plain = MethodType(type(layer).forward, layer)
        exact, actual = x.chunk(2)
        wanted = plain(exact)
        inputs, outputs = _rows(layer, actual, wanted)
        centres = [rows.mean(0) * (layer.bias is not None) for rows in (inputs, outputs)]
        weight, gram = _refitted(layer.weight, inputs - centres[0], outputs - centres[1])
        if name in low_bit:
            results[name] = rounded_for(weight, gram, mode, group_size)
            weight = results[name].dequantize()
            after_layer()
        layer.weight.copy_(weight)
        if layer.bias is not None:
            layer.bias.copy_(centres[1] - layer.weight.flatten(1) @ centres[0])
        return torch.cat([wanted, plain(actual)])

    try:
        for name, layer in layers.items():
            vars(layer)["forward"] = partial(forward, name, layer)
        run_twice()
    finally:
        for layer in layers.values():
            vars(layer).pop("forward", None)
    unused = set(low_bit) - results.keys()
    return results | {name: rounded(layers[name].weight, mode, group_size) for name in unused}


def _rows(layer: Layer, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return some of the vectors that the layer's matrix meets in `x`, with their outputs."""
    if isinstance(layer, nn.Conv2d):
        x, y = F.pad(x, layer._reversed_padding_repeated_twice), y.permute(0, 2, 3, 1)
        sizes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
        for axis, (side, stride, dilation) in enumerate(sizes, 2):
            x = x.unfold(axis, dilation * (side - 1) + 1, stride)[..., ::dilation]
        x = x.permute(0, 2, 3, 1, 4, 5)
    chosen = torch.randperm(y.shape[:-1].numel())[:_MOST_ROWS].sort().values.to(x.device)
    places = torch.unravel_index(chosen, y.shape[:-1])
    return x[places].flatten(1), y[places]


def _refitted(original: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights W with x Wᵀ near `y`, and xᵀx. Where `x` says little, `original` leads."""
    weight, gram = original.flatten(1), x.T @ x
    damping = _DAMPING + _DAMPING_WHEN_SCARCE * x.shape[1] / len(x)
    gram.diagonal().add_(damping * gram.diagonal().mean() + 1e-8)
    correction = torch.cholesky_solve(x.T @ (y - x @ weight.T), torch.linalg.cholesky(gram))
    return (weight + correction.T).view(original.shape), gram
