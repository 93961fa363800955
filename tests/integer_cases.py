"""Layers and inputs for the backends that multiply integers, and their exact results."""

import copy
import math
import random

import torch
from torch import nn

from discreta.aquarius.lowbit.backends import integers
from discreta.aquarius.lowbit.quantizer import Quantized


def random_layer(chance, is_linear):
    """Return a layer, and the shape of an input with the channels last."""
    inputs = chance.choice([2, 3, 7, 32, 50, 64, 128, 160, 320])
    outputs = chance.choice([1, 2, 5, 12, 31, 110, 661])
    images = chance.randint(1, 3)
    bias = chance.random() < 0.7
    if is_linear:
        inputs *= chance.choice([1, 9])
        return nn.Linear(inputs, outputs, bias), (images, chance.choice([1, 16, 17, 150]), inputs)
    pair = lambda *values: (chance.choice(values), chance.choice(values))  # noqa: E731
    geometry = [pair(1, 2, 3, 5), pair(1, 2, 3), pair(0, 1, 2), pair(1, 1, 2)]
    geometry = chance.choice([geometry, geometry, (3, 1, 1), (3, 2, 1), (1,), (3, 1, 2, 2)])
    layer = nn.Conv2d(inputs, min(outputs, 110), *geometry, bias=bias)
    reach = (
        d * (k - 1) + 1 - 2 * p
        for k, d, p in zip(layer.kernel_size, layer.dilation, layer.padding, strict=True)
    )
    sides = (max(r, 1) + chance.randrange(chance.choice([12, 12, 40])) for r in reach)
    return layer, (images, *sides, inputs)


def quick_layer(chance, is_linear):
    while True:
        layer, shape = random_layer(chance, is_linear)
        if math.prod(shape[:-1]) * layer.weight.numel() < 4e7:
            return layer, shape


def random_case(seed, make_layer=quick_layer):
    """Return a layer, its low-bit weight, and an input in whole numbers that round to themselves.

    Odd seeds have loud channels. Two of four have scales that fold, and the others' are exact.
    """
    chance = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(chance.randint(1, 3))
    layer, shape = make_layer(chance, seed % 3 == 0)
    # Every range spans 255, and most channels have a peak of 128 or more, so no other is loud.
    x = torch.randint(256, shape)
    tokens, channels = x.flatten(1, -2), shape[-1]
    zeros = torch.randint(256, (len(x), 1, 1))
    tokens[:, ::64, : channels // 2 + 2] = 255 * (zeros < 128)
    tokens[..., 0], tokens[..., 1] = 0, 255
    tokens -= zeros
    tokens[..., channels // 2 + 2 :].clamp_(-190, 190)
    if channels < 4:
        tokens[:] = 255 * (tokens > 0)
        tokens[..., :2] = 255
    has_runs = isinstance(layer, nn.Linear) or (
        (*layer.kernel_size, *layer.stride, *layer.padding) == (1, 1, 1, 1, 0, 0)
    )
    for run in tokens.split(64 if has_runs else tokens.shape[1], 1) if seed % 2 else ():
        few = torch.rand(len(x), 1, channels).argsort() < chance.choice([0, 1, 5, 40])
        is_loud = few & (torch.arange(channels) >= channels // 2 + 2)
        run[:] = torch.where(is_loud, run + 1300 * chance.choice([-1, 1]), run)

    group, size = chance.choice([128, 128, 64, 32, 256, 20, 3, 1, 1000]), layer.weight.shape
    codes = torch.randint(-1, 2, size, dtype=torch.int8) | (seed % 5 == 0)  # binary, if so
    scales = 2.0 ** torch.randint(-2, 1, (-(-size.numel() // group),))
    if seed % 4 < 2:  # each row's largest is 127 / 64, so the fold changes none
        scales = torch.randint(128, scales.shape) / 64
        scales[torch.arange(size[0]) * size[1:].numel() // group] = 127 / 64
    if layer.bias is not None:
        layer.bias.copy_(torch.randint(-9, 9, layer.bias.shape))
    x = x.float() if isinstance(layer, nn.Linear) else x.movedim(-1, 1).float().contiguous()
    return layer, Quantized(codes, scales.half(), group), x


def exact(layer, weight, x):
    """The layer in doubles, which hold these numbers without rounding."""
    layer = copy.deepcopy(layer).double()
    layer.weight.copy_(weight.dequantize())
    return layer(x.double())


def uneven(*shape):
    """Return activations with the channels last, whose sizes differ as a trained network's do."""
    return (
        torch.randn(shape)
        * torch.randn(shape[0], *[1] * (len(shape) - 2), shape[-1]).mul(1.5).exp()
    )


def with_rounded(x):
    """Return `uneven` activations and their rounded values, as a layer takes them."""
    tokens = x.view(len(x), -1, x.shape[-1])
    levels = (integers.round_images if x.ndim == 4 else integers.round_tokens)(tokens)
    assert levels.loud_values.any()
    rounded = levels.values().view(len(x), -1, x.shape[-1])[:, : tokens.shape[1]].reshape(x.shape)
    return (x.movedim(-1, 1), rounded.movedim(-1, 1)) if x.ndim == 4 else (x, rounded)
