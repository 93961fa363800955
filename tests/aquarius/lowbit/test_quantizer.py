import numpy as np
import pytest
import torch
from support import DEVICES

from discreta import aquarius

modes = pytest.mark.parametrize("mode", ["ternary", "binary"])


@modes
@pytest.mark.parametrize("device", DEVICES)
def test_codes_and_scales_follow_the_formula_group_by_group(mode, device):
    weight = torch.randn(7, 5, 3, 3).contiguous(memory_format=torch.channels_last)
    found = aquarius.quantize(weight.to(device), mode)
    groups = np.split(weight.numpy().ravel(), [128, 256])
    scales = [np.float16(np.abs(group).mean()) for group in groups]
    codes = [
        np.round(np.clip(w / s, -1, 1)) if mode == "ternary" else np.where(w >= 0, 1, -1)
        for w, s in zip(groups, scales, strict=True)
    ]
    assert (found.codes.dtype, found.scales.dtype) == (torch.int8, torch.float16)
    assert found.scales.tolist() == scales
    assert found.codes.flatten().tolist() == np.concatenate(codes).tolist()


@modes
def test_training_sees_exactly_the_packed_values_and_an_unchanged_gradient(mode):
    weight, upstream = torch.randn(9, 50, requires_grad=True), torch.randn(9, 50)
    weight.data.view(-1)[:128] = 0
    fake = aquarius.fake_quantize(weight, mode)
    fake.backward(upstream)
    assert torch.equal(fake, aquarius.quantize(weight, mode).dequantize())
    assert torch.equal(weight.grad, upstream)


@modes
def test_a_latent_weight_quantizes_back_to_its_codes_and_scales(mode):
    first = aquarius.quantize(torch.randn(33, 100), mode)
    second = aquarius.quantize(first.latent_weight(), mode)
    assert torch.equal(first.codes, second.codes)
    assert torch.equal(first.scales, second.scales)
