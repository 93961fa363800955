import math
from itertools import count, islice

import pytest
import torch
from integer_cases import exact, random_case, uneven, with_rounded
from support import DEVICES, relative_error
from torch import nn

from discreta.aquarius.lowbit.backends import integers, w2a8
from discreta.aquarius.lowbit.quantizer import Quantized, quantize

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _inference():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def built(layer, weight, device, dtype=torch.float32):
    moved = Quantized(weight.codes.to(device), weight.scales.to(device), weight.group_size)
    return w2a8.build(layer, moved, dtype).to(device)


def folding_cases():
    for seed in count():
        layer, weight, x = random_case(seed)
        is_quick = x.numel() * layer.weight[:, 0].numel() < 1e7  # in Triton's interpreter
        if seed % 4 < 2 and is_quick and not w2a8.build(layer, weight, x.dtype).is_detour:
            yield layer, weight, x


@pytest.mark.parametrize("first", [0, 8])
def test_whole_numbers_give_exactly_the_integer_product(first, device):
    for layer, weight, x in islice(folding_cases(), first, first + 8):
        expected = exact(layer, weight, x)
        found = built(layer, weight, device)(x.to(device))
        assert torch.equal(found.cpu().double(), expected), (layer, x.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 70, 384), (3, 384), (2, 5, 7, 128)], ids=str)
def test_the_layer_rounds_and_folds_as_the_tensor_operations_do(shape, dtype, device):
    x, channels = uneven(*shape).to(dtype), shape[-1]
    layer = nn.Conv2d(channels, 40, 3, padding=1) if x.ndim == 4 else nn.Linear(channels, 40)
    weight = quantize(layer.weight)
    fold = integers.fold(integers.in_spans(weight))
    layer.weight.copy_((fold.as_bytes() * fold.units[:, None]).view_as(layer.weight))
    x, rounded = with_rounded(x)
    expected = layer(rounded).to(dtype)
    found = built(layer, weight, device, dtype)(x.to(device))
    assert found.dtype == dtype
    assert relative_error(found, expected) < max(1e-5, torch.finfo(dtype).eps / 20)


@pytest.mark.parametrize("value", [1000, math.nan, math.inf])
@pytest.mark.parametrize("shape", [(2, 9, 128), (2, 128, 4, 4)], ids=str)
def test_an_image_does_not_depend_on_its_batch_and_what_is_not_finite_shows(shape, value, device):
    layer = nn.Conv2d(128, 8, 3, padding=1) if len(shape) == 4 else nn.Linear(128, 8)
    ours = built(layer, quantize(layer.weight), device)
    x = torch.randn(shape).to(device)
    x[0, 0, 0] = value
    together = ours(x)
    assert torch.equal(together[1:], ours(x[1:]))
    assert together[0].isfinite().all() == math.isfinite(value)


def test_weights_stay_at_two_bits_and_unequal_scales_are_not_folded(device):
    layer = nn.Linear(1024, 256, bias=False)
    ours = built(layer, quantize(layer.weight), device)
    assert sum(buffer.nbytes for buffer in ours.buffers()) * 8 < 2.2 * layer.weight.numel()
    layer.weight[:, :512] /= 1000
    weight, x = quantize(layer.weight), torch.randn(3, 1024)
    x[:, 512:] = 0
    found = built(layer, weight, device)(x.to(device))
    assert relative_error(found, x @ weight.dequantize().T) < 1e-5
