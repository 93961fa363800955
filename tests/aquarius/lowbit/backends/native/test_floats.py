import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, UNet2DModel
from support import relative_error
from torch import nn

from discreta import aquarius
from discreta.aquarius.lowbit.backends import native
from discreta.aquarius.lowbit.backends.native import floats
from discreta.aquarius.lowbit.backends.swaps import swapping
from discreta.aquarius.networks.fused_unet import (
    FusedAttention,
    FusedResnet,
    FusedUpBlock,
    FusedUpsample,
)


def test_winograd_s_convolution_is_torch_s_at_any_size(kernel):
    for seed in range(16):
        chance = random.Random(seed)
        torch.set_num_threads(chance.randint(1, 3))
        conv = nn.Conv2d(chance.choice([64, 128]), chance.choice([64, 192]), 3, padding=1)
        norm, sides = (
            nn.GroupNorm(8, conv.in_channels),
            [chance.choice([1, 2, 5, 8, 37]) for _ in "hw"],
        )
        norm.weight.normal_(), norm.bias.normal_()
        x = 2 + torch.randn(chance.randint(1, 2), conv.in_channels, *sides)
        residual = torch.randn_like(conv(x))
        assert (
            relative_error(
                floats.winograd(conv, [x], norm, residual), conv(F.silu(norm(x))) + residual
            )
            < 1e-4
        )
        doubled = F.interpolate(x, scale_factor=2)
        assert relative_error(floats.winograd(conv, [x], upsample=True), conv(doubled)) < 1e-4
        x[0, 0, 0, 0] = math.nan
        assert floats.winograd(conv, [x])[0, :, 0, 0].isnan().all()


def test_a_decoder_keeps_its_weights_and_its_pictures_and_other_types_still_run(kernel):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    stock, latents = (
        AutoencoderKL(block_out_channels=(64, 64), **blocks).eval(),
        torch.randn(2, 4, 9, 10),
    )
    native.fuse((fast := copy.deepcopy(stock)).decoder)
    assert {FusedResnet, FusedUpsample} <= set(map(type, fast.modules()))
    assert fast.state_dict().keys() == stock.state_dict().keys()
    assert 0 < relative_error(fast.decode(latents).sample, stock.decode(latents).sample) < 1e-4
    assert torch.equal(*(vae.double().decode(latents.double()).sample for vae in (fast, stock)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_parts_of_either_layout_count_as_joined(kernel, layout):
    first = torch.randn(3, 24, 5, 7).contiguous(memory_format=layout)
    parts = [first, torch.randn(3, 40, 5, 7)]
    x = torch.cat(parts, 1)
    conv, linear = nn.Conv2d(64, 9, 1), nn.Linear(64, 9, bias=False)
    torch.testing.assert_close(floats.pointwise(conv, parts), conv(x))
    alone = floats.pointwise(conv, [part[1:2] for part in parts])
    assert torch.equal(floats.pointwise(conv, parts)[1:2], alone)
    expected = linear(x.movedim(1, -1)).movedim(-1, 1)
    torch.testing.assert_close(floats.pointwise(linear, parts), expected)
    conv = nn.Conv2d(64, 64, 3, padding=1)
    assert relative_error(floats.winograd(conv, parts), conv(x)) < 1e-4


def test_float_products_and_copies_are_torch_s_at_any_size_and_layout(kernel):
    layouts = [torch.contiguous_format, torch.channels_last]
    for seed in range(40):
        chance = random.Random(seed)
        torch.set_num_threads(chance.randint(1, 3))
        images, sides = chance.randint(1, 3), [chance.choice([1, 2, 7, 19]) for _ in "hw"]
        parts = [
            torch.randn(images, chance.choice([1, 3, 16, 45]), *sides).contiguous(
                memory_format=chance.choice(layouts)
            )
            for _ in range(chance.randint(1, 2))
        ]
        x = torch.cat(parts, 1)
        conv = nn.Conv2d(x.shape[1], chance.choice([1, 2, 7, 36]), 1)
        torch.testing.assert_close(floats.pointwise(conv, parts), conv(x))
        for layout in layouts:
            found = floats.joined(parts, has_channels_last=layout == torch.channels_last)
            assert torch.equal(found, x)
            assert found.is_contiguous(memory_format=layout)


def test_parts_that_do_not_fit_are_refused(kernel):
    conv, part = nn.Conv2d(6, 2, 1), torch.randn(1, 3, 4, 4)
    for parts in ([part], [part, part[:, :, :2]], [part, part.double()]):
        with pytest.raises(ValueError, match="the native kernel"):
            floats.pointwise(conv, parts)


@pytest.mark.parametrize(
    "kept", [("conv1", "to_q"), ("conv2", "to_v"), ("conv1", "conv2", "conv_shortcut", "to_out")]
)
def test_blocks_with_float_layers_stay_fused_and_do_not_depend_on_the_batch(kernel, kept):
    unet = UNet2DModel(
        block_out_channels=(64, 64),
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
        layers_per_block=1,
    )
    aquarius.save_packed(aquarius.make_lowbit(unet, skip=["conv_in", "conv_out", *kept]), "unet")
    fused, dense = (
        aquarius.load_packed("unet", name, dtype=torch.float32) for name in ("native", "dense")
    )
    kinds = [type(block) for block in fused.modules()]
    assert [kinds.count(k) for k in (FusedResnet, FusedAttention, FusedUpBlock)] == [8, 4, 1]
    x = torch.randn(3, 3, 16, 16)
    found = fused(x, 500).sample
    assert relative_error(found, dense(x, 500).sample) < 0.03
    assert torch.equal(found[1:2], fused(x[1:2], 500).sample)
    narrow = aquarius.load_packed("unet", "native", dtype=torch.bfloat16)
    assert relative_error(narrow(x.bfloat16(), 500).sample.float(), found) < 0.05


def swapped():
    return swapping("native", torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_with_few_channels_is_torch_s_and_does_not_depend_on_the_batch(
    kernel, layout
):
    for seed in range(24):
        chance = random.Random(seed)
        channels = chance.sample([1, 3, 8, 40], 2)
        options = chance.choice([{}, {}, {"bias": False}, {"stride": 2}, {"dilation": 2}])
        conv = nn.Conv2d(*channels, 3, padding=1, **options).to(memory_format=layout)
        sides = chance.sample([3, 4, 9], 2)
        x = torch.randn(3, channels[0], *sides).contiguous(memory_format=layout)
        with swapped():
            found, alone = conv(x), conv(x[1:2])
        torch.testing.assert_close(found, conv(x))
        assert torch.equal(found[1:2], alone)


@pytest.mark.parametrize("inputs", [32, 40, 96])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_float_linear_on_a_few_rows_is_torch_s_and_keeps_its_gradient(kernel, inputs, has_bias):
    linear, x = nn.Linear(inputs, 70, has_bias), torch.randn(inputs, 5).T
    with swapped():
        found, alone = linear(x), linear(x[3:4])
        with torch.enable_grad():
            linear(x).sum().backward()
    torch.testing.assert_close(found, linear(x))
    assert torch.equal(found[3:4], alone)
    torch.testing.assert_close(linear.weight.grad, x.sum(0).expand(70, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_doubling_an_image_is_torch_s(kernel, dtype):
    x = torch.randn(2, 3, 4, 5, dtype=dtype)
    with swapped():
        found = F.interpolate(x, scale_factor=2.0, mode="nearest")
    assert torch.equal(found, F.interpolate(x, scale_factor=2.0))
