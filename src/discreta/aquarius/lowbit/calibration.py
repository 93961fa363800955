"""Rounding a trained model layer by layer, so that each layer makes up for those before it.

One pass carries the calibration inputs twice: through the original, and through the rounded model.
Each layer is refitted to give the original's outputs from the rounded model's inputs. Then its
columns are rounded one by one, with each error fed back into the rest, as in GPTQ (Frantar et al.,
2023).
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.quantizer import Quantized, as_groups, from_groups, quantize
from discreta.aquarius.lowbit.scales import nearest_codes

_MOST_ROWS, _BLOCK, _ALTERNATIONS = 2**14, 128, 4
_DAMPING, _DAMPING_WHEN_SCARCE = 0.01, 0.1


def rounded(weight: Tensor, mode: str, group_size: int) -> Quantized:
    """Return the nearest codes and scales, by turns the best codes and the best scales for them."""
    groups = as_groups(weight.detach().float(), group_size)
    scales = quantize(weight, mode, group_size).scales.float()[:, None]
    is_real = as_groups(torch.ones_like(weight, dtype=torch.bool), group_size)
    for _ in range(_ALTERNATIONS):
        codes = nearest_codes(groups / scales.clamp_min(1e-8), mode) * is_real
        scales = (groups * codes).sum(1, keepdim=True) / codes.abs().sum(1, True).clamp_min(1)
    return Quantized(
        from_groups(codes, weight.shape).to(torch.int8), scales[:, 0].half(), group_size
    )


@torch.no_grad()
def round_in_order(
    layers: Mapping[str, Layer],
    run_twice: Callable[[], object],
    mode: str,
    group_size: int,
    after_layer: Callable[[], object] = lambda: None,
) -> dict[str, Quantized]:
    """Return the rounded weights. The layers get them too, with biases to match.

    `run_twice` calls the model once, on a batch whose second half repeats its first.
    """
    results: dict[str, Quantized] = {}

    def forward(name: str, layer: Layer, x: Tensor) -> Tensor:
        plain = MethodType(type(layer).forward, layer)
        exact, actual = x.chunk(2)
        wanted = plain(exact)
        inputs, outputs = _rows(layer, actual, wanted)
        centres = [rows.mean(0) * (layer.bias is not None) for rows in (inputs, outputs)]
        weight = _fitted(layer.weight, inputs - centres[0], outputs - centres[1], mode, group_size)
        results[name] = weight
        layer.weight.copy_(weight.dequantize())
        if layer.bias is not None:
            layer.bias.copy_(centres[1] - layer.weight.flatten(1) @ centres[0])
        after_layer()
        return torch.cat([wanted, plain(actual)])

    try:
        for name, layer in layers.items():
            vars(layer)["forward"] = partial(forward, name, layer)
        run_twice()
    finally:
        for layer in layers.values():
            vars(layer).pop("forward", None)
    unused = layers.keys() - results.keys()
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


def _fitted(original: Tensor, x: Tensor, y: Tensor, mode: str, group_size: int) -> Quantized:
    """Return low-bit weights W with x Wᵀ near `y`. Where `x` says little, `original` leads."""
    weight, gram = original.flatten(1), x.T @ x
    order = gram.diagonal().argsort()  # the strongest inputs are rounded first, and made up for
    damping = _DAMPING + _DAMPING_WHEN_SCARCE * x.shape[1] / len(x)
    gram.diagonal().add_(damping * gram.diagonal().mean() + 1e-8)
    factor = torch.linalg.cholesky(gram[order][:, order])
    correction = torch.cholesky_solve((x.T @ (y - x @ weight.T))[order], factor)
    weight = weight + correction.T[:, order.argsort()]
    scales = rounded(weight, mode, group_size).scales
    sizes = Quantized(torch.ones_like(weight), scales, group_size).dequantize().clamp_min(1e-8)
    codes = _with_feedback(weight.T[order], sizes.T[order], factor, mode)[order.argsort()]
    return Quantized(codes.T.reshape(original.shape).to(torch.int8), scales, group_size)


def _with_feedback(columns: Tensor, sizes: Tensor, factor: Tensor, mode: str) -> Tensor:
    """Return codes that make ‖factorᵀ (columns - codes · sizes)‖ small, from the last column on."""
    shares = factor / factor.diagonal()
    aims, codes, errors = columns.clone(), torch.empty_like(columns), torch.empty_like(columns)
    for stop in range(len(columns), 0, -_BLOCK):
        start = max(0, stop - _BLOCK)
        for i in reversed(range(start, stop)):
            codes[i] = nearest_codes(aims[i] / sizes[i], mode)
            torch.addcmul(columns[i], codes[i], sizes[i], value=-1, out=errors[i])
            aims[start:i].addr_(shares[i, start:i], errors[i])
        aims[:start].addmm_(shares[start:stop, :start].T, errors[start:stop])
    return codes
