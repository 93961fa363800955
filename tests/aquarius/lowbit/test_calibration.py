import copy
from dataclasses import replace
from itertools import islice

import pytest
import torch
from support import relative_error, seeded
from torch import nn

from discreta import DiscretaError
from discreta.aquarius.lowbit.calibration import round_in_order, trial_harms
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


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.inner, self.last = nn.Linear(16, 16), nn.Linear(16, 96), nn.Linear(96, 16)
        self.gate = nn.Parameter(torch.linspace(0.5, 2, 16))

    def forward(self, x):
        return self.stem(x) + self.gate * self.last(self.inner(x).tanh())


def rounding(model, inputs, *kind, forget=lambda found: {}, **options):
    """`forget` returns the findings of a layer's scan that the rounding is to do without."""
    layers, calls = weight_layers(model), [Call((x,)) for x in inputs]
    *_, found = scan(model, layers, calls)
    found = {name: replace(each, **forget(each)) for name, each in found.items()}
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


def test_the_scan_estimates_the_error_that_rounding_one_layer_makes():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 8)).requires_grad_(False)
    x, layer = torch.randn(4000, 64), model[0]
    *_, found = scan(model, {"0": layer}, map(Call.of, x.split(1000)))
    estimate, wanted = found["0"].harm(layer.weight, "ternary", 64), model(x)
    layer.weight.copy_(rounded(layer.weight, "ternary", 64).dequantize())
    assert estimate == pytest.approx(float((model(x) - wanted).square().sum()), rel=0.2)


def test_a_trial_tells_inputs_that_few_codes_can_follow_and_changes_nothing():
    torch.manual_seed(0)
    model, shares = nn.Sequential(nn.Linear(64, 16)), []
    weight = model[0].weight.clone()
    for x in (torch.randn(800, 64), torch.randn(800, 4) @ torch.randn(4, 64)):
        calls = [*map(Call.of, x.chunk(4))]
        *_, found = scan(model, weight_layers(model), calls)
        harm = dict(trial_harms(model, calls, found, "ternary", 64))["0"]
        shares.append(harm / found["0"].harm(weight, "ternary", 64))
    assert 0.7 < shares[0] < 1.5 and shares[1] < 0.2
    assert torch.equal(model[0].weight, weight)


def test_gradients_steer_the_error_away_from_what_the_rest_of_the_model_reads():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(32, 64), nn.Conv1d(64, 2, 1, bias=False))
    original.insert(1, nn.Unflatten(1, (64, 1))).requires_grad_(False)
    x, new, errors = torch.randn(1000, 32), torch.randn(200, 32), []
    for forget in (lambda _: {}, lambda found: {"outputs": 0 * found.outputs, "powers": {}}):
        list(rounding(model := copy.deepcopy(original), [x], "ternary", 32, forget=forget))
        errors.append(relative_error(model(new), original(new)))
    assert errors[0] < 0.5 * errors[1]


def test_the_end_of_a_residual_branch_makes_up_for_the_stream_that_it_joins():
    x, new = torch.randn(2, 1000, 16, generator=seeded())
    errors = []
    for forget in (lambda _: {}, lambda _: {"joins": {}}):
        list(rounding(model := Residual(), [x], "ternary", 16, forget=forget))
        errors.append(relative_error(model(new), Residual()(new)))
    assert errors[0] < 0.5 * errors[1]


def test_a_rounding_that_was_cut_off_ends_as_an_unbroken_one():
    inputs = smooth_pictures(0, 40).split(20)
    kept = dict(islice(rounding(network(), inputs, "ternary", 50), 2))
    list(rounding(whole := network(), inputs, "ternary", 50))
    again = dict(rounding(resumed := network(), inputs, "ternary", 50, earlier=kept.get))
    assert all(again[name] is kept[name] for name in kept)
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


def test_make_lowbit_calibrates_on_tensors_arguments_or_keywords():
    x, new = torch.randn(2, 600, 16, generator=seeded())
    first, second, third = x.chunk(3)
    model = make_lowbit(Residual(), group_size=16, calibration=[first, (second,), {"x": third}])
    plain = make_lowbit(Residual(), group_size=16)
    errors = [relative_error(each(new), Residual()(new)) for each in (model, plain)]
    assert errors[0] < 0.4 * errors[1]
    assert (len(low_bit_layers(model)), model.training) == (3, True)
    assert all(parameter.requires_grad for parameter in model.parameters())
    for module, options, message in [
        (model, {}, "low-bit already"),
        (Residual(), {"calibration": x}, "a list of batches"),
        (Residual(), {"calibration": []}, "a list of batches"),
        (Residual(), {"calibration": [x / 0]}, "not finite"),
        (Residual(), {"quantizer": lambda groups: (groups.sign(), groups.std(1))}, "no quantizer"),
    ]:
        with pytest.raises(DiscretaError, match=message):
            make_lowbit(module, **{"calibration": [x]} | options)


def test_calibration_reaches_the_projections_of_torch_s_attention():
    torch.manual_seed(0)
    original = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x, new = torch.randn(2, 64, 8, 6) @ torch.randn(6, 32)
    plain, model = (make_lowbit(copy.deepcopy(original), calibration=c) for c in (None, [x]))
    errors = [relative_error(each(new), original(new)) for each in (model, plain)]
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
