import copy

import pytest
import torch
from support import relative_error, seeded
from torch import nn

from discreta.aquarius.lowbit.calibration import round_in_order
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.fitting import rounded, rounded_for
from discreta.aquarius.lowbit.layers import (
    learn_scales,
    low_bit_layers,
    quantized_ahead,
    weight_layers,
)
from discreta.aquarius.lowbit.quantizer import Quantizer, as_groups, quantize
from discreta.aquarius.lowbit.scales import UNIT
from discreta.aquarius.lowbit.selection import make_lowbit
from discreta.aquarius.lowbit.sensitivity import scan

MODES = ["ternary", "binary"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(6, 20, 3, padding=2, dilation=2),
        nn.SiLU(),
        nn.Conv2d(20, 32, 3, stride=2, bias=False),
        nn.Flatten(),
        nn.Linear(288, 16),
    )


def smooth_pictures(seed, count=400):
    coarse = torch.randn(count, 6, 2, 2, generator=seeded(seed))
    return nn.functional.interpolate(coarse, 8, mode="bilinear")


def for_inputs(weight, x, *kind):
    return rounded_for(weight, (x.T @ x)[None], torch.ones(len(weight), 1, 1), *kind)


def rounding(model, inputs, *kind, **options):
    layers, calls = weight_layers(model), [Call((x,)) for x in inputs]
    torch.manual_seed(0)
    *_, found = scan(model, layers, calls)
    return round_in_order(model, calls, found, layers, *kind, **options)


def test_rounding_normal_weights_reaches_the_least_error_that_three_levels_allow():
    weight = torch.randn(64, 1024, generator=seeded())
    error = (rounded(weight, "ternary", 1024).dequantize() - weight).square().mean()
    assert float(error) == pytest.approx(0.1902, abs=0.004)  # Max, 1960, table I


@pytest.mark.parametrize("mode", MODES)
def test_rounding_for_given_inputs_nears_the_best_of_all_codes(mode):
    x, weight = torch.randn(500, 8, generator=seeded()), torch.randn(64, 8, generator=seeded(1))
    x = x.cumsum(1)
    values = torch.tensor([-1.0, 0, 1] if mode == "ternary" else [-1.0, 1])
    options = torch.nn.functional.normalize(x @ torch.cartesian_prod(*[values] * 8).T, dim=0)
    outputs = x @ weight.T
    least = (outputs.square().sum(0) - (options.T @ outputs).square().amax(0)).sum()
    found, nearest = (
        (x @ result.dequantize().T - outputs).square().sum()
        for result in (for_inputs(weight, x, mode, 8), rounded(weight, mode, 8))
    )
    assert least <= found < 2 * least < nearest


def test_rounding_for_given_inputs_halves_the_error_of_gptq_on_weights_with_heavy_tails():
    x = torch.randn(2000, 32, generator=seeded()) @ torch.randn(32, 256, generator=seeded(1))
    x += 0.5 * torch.randn(2000, 256, generator=seeded(2))
    weight, gram = torch.randn(16, 256, generator=seeded(3)) ** 3, x.T @ x
    scales, left = rounded(weight, "ternary", 256).scales.float(), weight.clone()
    upper = torch.linalg.cholesky(gram.double().inverse(), upper=True).float()
    for i in range(256):  # Frantar et al., 2023, algorithm 1
        error = left[:, i] - scales * (left[:, i] / scales).clamp(-1, 1).round()
        left[:, i:] -= torch.outer(error, upper[i, i:] / upper[i, i])
    found = for_inputs(weight, x, "ternary", 256).dequantize()
    errors = [(x @ (result - weight).T).square().sum() for result in (found, left)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("mode", MODES)
def test_calibration_halves_the_error_of_plain_rounding_on_new_inputs(mode):
    original, calibrated, plain, x = network(), network(), network(), smooth_pictures(0)
    layers = weight_layers(calibrated)
    fitted = dict(rounding(calibrated, x.split(150), mode, 50))
    for name, layer in weight_layers(plain).items():
        layer.weight.data = rounded(layer.weight, mode, 50).dequantize()
        assert torch.equal(layers[name].weight, fitted[name].weight.dequantize())
    new = smooth_pictures(1)
    errors = [relative_error(model(new), original(new)) for model in (calibrated, plain)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("mode", MODES)
def test_learned_scales_change_no_output_and_get_autograd_s_gradients(mode):
    model, x = make_lowbit(network(), mode, 50), smooth_pictures(0, 4)
    before, layer = model(x), model[0]
    codes = quantize(layer.weight, mode, 50).codes
    learn_scales(model)
    assert torch.equal(model(x), before)
    outer = torch.randn(layer.weight.shape, generator=seeded())
    found = torch.autograd.grad(layer.low_bit_weight(), [layer.weight, layer.log_scales], outer)
    through = as_groups(codes + (layer.weight - layer.weight.detach()) / UNIT, 50)
    total = (through * layer.log_scales.exp()[:, None] * as_groups(outer, 50)).sum()
    expected = torch.autograd.grad(total, [layer.weight, layer.log_scales])
    assert max(map(relative_error, found, expected)) < 1e-5


def test_quantizing_ahead_changes_no_bit_of_the_outputs_or_the_gradients():
    ahead, x = make_lowbit(network(), "ternary", 32), smooth_pictures(0, 4)
    usual = copy.deepcopy(ahead)
    with quantized_ahead(ahead, torch.float32):
        assert [type(m.quantizer) is not Quantizer for m in low_bit_layers(ahead).values()] == [
            False,
            True,
            True,
        ]
        ahead(x).square().sum().backward()
    usual(x).square().sum().backward()
    pairs = zip(ahead.parameters(), usual.parameters(), strict=True)
    assert all(torch.equal(ours.grad, theirs.grad) for ours, theirs in pairs)
    assert all(type(layer.quantizer) is Quantizer for layer in low_bit_layers(ahead).values())
