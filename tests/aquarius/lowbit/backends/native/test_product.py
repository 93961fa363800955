import copy
import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from integer_cases import exact, random_case, uneven, with_rounded
from support import relative_error
from torch import nn

from discreta.aquarius.lowbit.backends import integers, low_rank
from discreta.aquarius.lowbit.backends.native.layer import NativeLayer
from discreta.aquarius.lowbit.quantizer import Quantized, quantize


def built(layer, weight, kernel, seed):
    """Return the native layer of a case. It folds only if the case's scales are made for that."""
    can_fold = kernel.can_fold and seed % 4 < 2
    return NativeLayer(layer, weight, SimpleNamespace(path=kernel.path, can_fold=can_fold))


def test_whole_numbers_give_exactly_the_integer_product(kernel):
    for seed in range(96):
        layer, weight, x = random_case(seed)
        native = built(layer, weight, kernel, seed)
        assert native.is_folded == (kernel.can_fold and seed % 4 < 2)
        expected = exact(layer, weight, x)
        assert torch.equal(native(x).double(), expected), (seed, layer, x.shape)
        if isinstance(layer, nn.Linear):
            found = native.multiply(native.round(x.mT[:, :, None]))[:, :, 0].mT
            assert torch.equal(found.double(), expected), (seed, layer, x.shape)


@pytest.mark.parametrize("seed", [1, 3], ids=["folded", "exact"])
def test_a_layer_of_several_blocks_along_every_axis_is_exact(kernel, seed):
    layer, weight, x = random_case(seed, lambda *_: (nn.Linear(1408, 661), (2, 135, 1408)))
    assert torch.equal(built(layer, weight, kernel, seed)(x).double(), exact(layer, weight, x))


@pytest.mark.parametrize("shape", [(2, 150, 384), (70, 384), (2, 1, 40), (2, 9, 11, 192)], ids=str)
def test_the_kernel_rounds_and_folds_as_the_tensor_operations_do(kernel, shape):
    x, channels = uneven(*shape), shape[-1]
    layer = nn.Conv2d(channels, 40, 3, padding=1) if x.ndim == 4 else nn.Linear(channels, 40)
    weight = made_ternary(layer)
    native = NativeLayer(layer, weight, kernel)
    if kernel.can_fold:
        fold = integers.fold(integers.in_spans(weight))
        folded = fold.as_bytes()[:, : layer.weight[0].numel()] * fold.units[:, None]
        layer.weight.copy_(folded.view_as(layer.weight))
    x, rounded = with_rounded(x)
    # A value half way between two levels may go either way.
    assert relative_error(native(x), layer(rounded)) < relative_error(layer(x), layer(rounded)) / 30


def test_a_layer_whose_scales_are_too_unequal_keeps_them(kernel):
    layer, x = nn.Linear(256, 3, bias=False), torch.zeros(2, 256)
    x[:, 128:] = 255
    codes, scales = torch.ones(3, 256, dtype=torch.int8), torch.tensor([1, 2**-10] * 3).half()
    assert (NativeLayer(layer, Quantized(codes, scales, 128), kernel)(x) == 255 / 8).all()


@pytest.mark.parametrize("depth", [2304, 66304, 66560])
@pytest.mark.parametrize("code", [-1, 0, 1])
def test_the_largest_sums_neither_saturate_nor_overflow(kernel, code, depth):
    codes, layer = torch.full((7, depth), code, dtype=torch.int8), nn.Linear(depth, 7, bias=False)
    native = NativeLayer(layer, Quantized(codes, torch.ones(7 * depth // 256).half(), 256), kernel)
    found = native(torch.full((3, depth), 255.0))
    torch.testing.assert_close(found, torch.full((3, 7), code * 255.0 * depth), rtol=1e-6, atol=0)


def test_an_image_depends_neither_on_its_batch_nor_on_the_threads(kernel):
    for seed in range(24):
        layer, weight, x = random_case(seed)
        native, axis = NativeLayer(layer, weight, kernel), 1 if x.ndim == 4 else -1
        x = uneven(3, *x.movedim(axis, -1).shape[1:]).movedim(-1, axis)
        x = x[:, 0] if seed % 9 == 3 else x
        x[0] *= 1000
        together = native(x)
        torch.set_num_threads(1 + torch.get_num_threads() % 3)
        assert torch.equal(native(x[1:2]), together[1:2]), seed


def test_rows_that_share_some_loud_channels_give_the_bits_that_they_give_alone(kernel):
    native, x = ternary(nn.Linear(256, 13), kernel), torch.randn(300, 256)
    x[:100, :5] *= 1000  # the same channels, then none, then many and mostly different ones
    x[150:] *= torch.where(torch.rand(150, 256) < 0.2, 1000, 1)
    assert torch.equal(native(x), torch.cat([native(row) for row in x.split(1)]))


@pytest.mark.parametrize("value", [0, 0.37, -5, 1e-35, 1e30, -1e30])
def test_zero_constant_tiny_and_huge_inputs_are_right(kernel, value):
    for seed in range(9):
        layer, weight, x = random_case(seed)
        x = torch.full_like(x, value)
        found, expected = built(layer, weight, kernel, seed)(x), exact(layer, weight, x)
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


def made_ternary(layer):
    codes = torch.randint(-1, 2, layer.weight.shape, dtype=torch.int8)
    weight = Quantized(codes, (0.01 + torch.rand(-(-codes.numel() // 128)) / 30).half(), 128)
    layer.weight.copy_(weight.dequantize())
    return weight


def ternary(layer, kernel):
    return NativeLayer(layer, made_ternary(layer), kernel)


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
    found = native.multiply(native.round(x.mT[:, :, None], norm), gated="geglu")[:, :, 0].mT
    assert relative_error(found, value * F.gelu(gate)) < 0.03


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("images", [1, 2])
def test_joined_modulated_inputs_and_gated_rows_fuse_to_what_torch_gives(kernel, images, with_lora):
    linear, norm = nn.Linear(192, 150), nn.LayerNorm(192, elementwise_affine=images == 1)
    native, x = ternary(linear, kernel), torch.randn(2, 70, 192)
    if with_lora:
        down, up = torch.randn(2, 192) / 10, torch.randn(150, 2) / 10
        low_rank.attach(native, down, up)
        linear.weight += up @ down
    gain, shift = uneven(images, 192), torch.randn(images, 192)
    gate, residual = torch.randn(images, 50), torch.randn(2, 50, 1, 70)
    first, second = linear(norm(x) * gain[:, None] + shift[:, None])[..., 37:137].chunk(2, -1)
    rounded = native.round(x.mT[:, :, None].split([130, 62], 1), norm, modulation=(gain, shift))
    found = native.multiply(rounded, None, residual, "swiglu", gate, slice(37, 137)) - residual
    assert relative_error(found[:, :, 0].mT, F.silu(first) * second * gate[:, None]) < 0.01


def test_a_convolution_takes_joined_inputs_and_16_bit_ones(kernel):
    native, x = ternary(nn.Conv2d(48, 21, 3), kernel), uneven(2, 5, 7, 48).movedim(-1, 1).bfloat16()
    expected = native(x.float())
    assert torch.equal(native.multiply(native.round(x.float().split([5, 43], 1))), expected)
    assert torch.equal(native(x), expected.bfloat16())


def test_a_wrong_shape_type_or_stride_is_refused_before_the_kernel_sees_it(kernel):
    conv, x = ternary(nn.Conv2d(8, 5, 3), kernel), torch.randn(1, 8, 4, 4)
    pointwise, padded = (
        ternary(nn.Conv2d(8, 5, 1), kernel),
        ternary(nn.Conv2d(8, 5, 3, padding=1), kernel),
    )
    shortened, strided = copy.deepcopy(conv), copy.deepcopy(conv)
    shortened.codes, strided.row_terms = conv.codes[:-1], torch.zeros(5, 2).T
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
        lambda: conv.multiply(conv.round(x), gated="geglu"),
        lambda: conv.multiply(conv.round(x), rows=slice(2, 6)),
        lambda: conv.multiply(conv.round(x), gate=torch.ones(2, 5)),
        lambda: conv.round((x[:, :4], x[:, 4:, 1:])),
        lambda: ternary(nn.Linear(8, 5), kernel)(x),
        lambda: shortened(x),
        lambda: strided(x),
    ]:
        with pytest.raises(ValueError, match=r"native kernel|cannot take"):
            mistake()


@pytest.mark.parametrize("sides", [(1, 1), (3, 4), (2, 9), (5, 16), (4, 37)], ids=str)
def test_rounding_an_image_as_doubled_gives_the_bits_of_doubling_it_first(kernel, sides):
    conv = nn.Conv2d(16, 5, 3, padding=1)
    layer = NativeLayer(conv, quantize(conv.weight), kernel)
    x = torch.randn(3, 16, *sides)
    x[1, 2] *= 100  # a loud channel
    expected = layer(F.interpolate(x, scale_factor=2))
    assert torch.equal(layer.multiply(layer.round(x, doubled=True)), expected)
