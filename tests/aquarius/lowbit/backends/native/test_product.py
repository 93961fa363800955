import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import relative_error
from torch import nn

from discreta.aquarius.lowbit.backends.native.layer import NativeLayer
from discreta.aquarius.lowbit.quantizer import Quantized


def random_case(seed):
    """Return a layer, its low-bit weight with scales that are powers of two, and an input."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(chance.randint(1, 3))
    inputs = chance.choice([2, 3, 7, 32, 50, 64, 128, 160, 320])
    outputs, images = chance.choice([1, 2, 5, 12, 31, 110, 541]), chance.randint(1, 3)
    if seed % 3 == 0:
        inputs *= chance.choice([1, 9])
        layer = nn.Linear(inputs, outputs, bias=chance.random() < 0.7)
        x = torch.randint(256, (images, chance.choice([1, 17, 150]), inputs))
        x[..., 0], x[..., 1] = 0, 255
    else:
        pair = lambda *values: (chance.choice(values), chance.choice(values))  # noqa: E731
        geometry = [pair(1, 2, 3, 5), pair(1, 2, 3), pair(0, 1, 2), pair(1, 1, 2)]
        geometry = chance.choice([geometry, geometry, (3, 1, 1), (3, 2, 1), (1,), (3, 1, 2, 2)])
        layer = nn.Conv2d(inputs, min(outputs, 110), *geometry, bias=chance.random() < 0.7)
        reach = (
            d * (k - 1) + 1 - 2 * p
            for k, d, p in zip(layer.kernel_size, layer.dilation, layer.padding, strict=True)
        )
        x = torch.randint(256, (images, inputs, *(max(r, 1) + chance.randrange(12) for r in reach)))
        x[:, 0], x[:, 1] = 0, 255
    # Every range then spans 255 whole numbers, so that rounding to 256 levels changes nothing.
    x = (x - torch.randint(256, (images, *[1] * (x.ndim - 1)))).float()
    group, shape = chance.choice([128, 128, 64, 32, 256, 20, 3, 1, 1000]), layer.weight.shape
    codes = torch.randint(-1, 2, shape, dtype=torch.int8) | (seed % 5 == 0)  # binary, if so
    scales = 2.0 ** torch.randint(-2, 1, (-(-shape.numel() // group),))
    if layer.bias is not None:
        layer.bias.copy_(torch.randint(-9, 9, layer.bias.shape))
    return layer, Quantized(codes, scales.half(), group), x


def exact(layer, weight, x):
    """The layer in doubles, which hold these whole numbers of quarters without rounding."""
    layer = copy.deepcopy(layer).double()
    layer.weight.copy_(weight.dequantize())
    return layer(x.double())


def test_whole_numbers_give_exactly_the_integer_product(kernel):
    for seed in range(90):
        layer, weight, x = random_case(seed)
        found = NativeLayer(layer, weight, kernel)(x)
        assert torch.equal(found.double(), exact(layer, weight, x)), (seed, layer, x.shape)


@pytest.mark.parametrize("code", [-1, 0, 1])
def test_the_largest_sums_of_a_group_do_not_saturate(kernel, code):
    codes, layer = torch.full((7, 2304), code, dtype=torch.int8), nn.Linear(2304, 7, bias=False)
    native = NativeLayer(layer, Quantized(codes, torch.ones(63).half(), 256), kernel)
    assert (native(torch.full((3, 2304), 255.0)) == code * 255 * 2304).all()


def test_an_image_depends_neither_on_its_batch_nor_on_the_threads(kernel):
    for seed in range(24):
        layer, weight, x = random_case(seed)
        native, x = NativeLayer(layer, weight, kernel), torch.randn(3, *x.shape[1:])
        x[0] *= 1000
        together = native(x)
        torch.set_num_threads(1 + torch.get_num_threads() % 3)
        assert torch.equal(native(x[1:2]), together[1:2]), seed


@pytest.mark.parametrize("value", [0, 0.37, -5, 1e-35, 1e30, -1e30])
def test_zero_constant_tiny_and_huge_inputs_are_right(kernel, value):
    for seed in range(9):
        layer, weight, x = random_case(seed)
        x = torch.full_like(x, value)
        found, expected = NativeLayer(layer, weight, kernel)(x), exact(layer, weight, x)
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-25, seed


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_comes_out_as_nan_and_spares_the_other_images(kernel, value):
    for seed in range(18):
        layer, weight, x = random_case(seed)
        native, x = NativeLayer(layer, weight, kernel), torch.cat([x, x[:1]])
        clean = native(x)
        x[-1].view(-1)[random.Random(seed).randrange(x[0].numel())] = value
        found = native(x)
        assert found[~exact(layer, weight, x).isfinite()].isnan().all(), seed
        assert found.isnan().any()
        assert torch.equal(found[:-1], clean[:-1])


def ternary(layer, kernel):
    codes = torch.randint(-1, 2, layer.weight.shape, dtype=torch.int8)
    weight = Quantized(codes, (torch.rand(-(-codes.numel() // 128)) / 20).half(), 128)
    layer.weight.copy_(weight.dequantize())
    return NativeLayer(layer, weight, kernel)


def randomised(norm):
    norm.weight.normal_(), norm.bias.normal_()
    return norm


@pytest.mark.parametrize("side", [1, 3, 19])
@pytest.mark.parametrize("silu", [False, True])
def test_group_norm_silu_shift_and_residual_fuse_to_what_torch_gives(kernel, side, silu):
    conv, norm = nn.Conv2d(48, 21, 3, padding=1), randomised(nn.GroupNorm(4, 48))
    native, x = ternary(conv, kernel), 300 + 5 * torch.randn(2, 48, side, 7)
    shift, residual = torch.randn(2, 21), torch.randn(2, 21, side, 7)
    expected = conv(F.silu(norm(x)) if silu else norm(x))
    found = native.multiply(native.round(x, norm, silu), shift, residual)
    assert relative_error(found - residual - shift[..., None, None], expected) < 0.025
    x[1, 5, 0, 3] = math.nan
    assert native.multiply(native.round(x, norm, silu)).isnan().flatten(1).all(1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("width", "outputs", "tokens"), [(40, 14, 1), (128, 250, 77), (1300, 2, 9)]
)
def test_layer_norm_and_the_gate_fuse_to_what_torch_gives(kernel, width, outputs, tokens):
    linear, norm = nn.Linear(width, outputs), randomised(nn.LayerNorm(width))
    native, x = ternary(linear, kernel), 50 + torch.randn(2, tokens, width)
    value, gate = linear(norm(x)).chunk(2, -1)
    found = native.multiply(native.round(x.mT[:, :, None], norm), gated=True)[:, :, 0].mT
    assert relative_error(found, value * F.gelu(gate)) < 0.03


def test_a_wrong_shape_type_or_stride_is_refused_before_the_kernel_sees_it(kernel):
    conv, x = ternary(nn.Conv2d(8, 5, 3), kernel), torch.randn(1, 8, 4, 4)
    pointwise, padded = (
        ternary(nn.Conv2d(8, 5, 1), kernel),
        ternary(nn.Conv2d(8, 5, 3, padding=1), kernel),
    )
    shortened, strided = copy.deepcopy(conv), copy.deepcopy(conv)
    shortened.codes, strided.row_sums = conv.codes[:-1], torch.zeros(10)[::2]
    for mistake in [
        lambda: conv(x[:, :7]),
        lambda: conv(x[:, :, :2]),
        lambda: conv(x[:0]),
        lambda: conv(x.double()),
        lambda: conv(x.to("meta")),
        lambda: conv.round(x, nn.GroupNorm(1, 4)),
        lambda: conv.multiply(pointwise.round(x)),
        lambda: padded.multiply(conv.round(x)),
        lambda: conv.multiply(conv.round(x), residual=x),
        lambda: conv.multiply(conv.round(x), gated=True),
        lambda: shortened(x),
        lambda: strided(x),
    ]:
        with pytest.raises(ValueError, match=r"native kernel|cannot take"):
            mistake()
