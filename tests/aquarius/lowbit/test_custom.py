import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import relative_error, seeded
from torch import nn

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.backend_table import BACKENDS
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.layers import quantized_ahead
from discreta.aquarius.storage.model_file import ModelFile

pytestmark = pytest.mark.filterwarnings("ignore:the int4 kernel")
CPU = torch.device("cpu")


def absmax(groups):
    scales = groups.abs().amax(1)
    return (groups / scales[:, None]).round(), scales


def signs(groups):
    return groups.sign(), groups.square().mean(1, keepdim=True).sqrt()


def network():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.Flatten(), nn.Linear(128, 16))


@pytest.mark.parametrize(("mode", "function"), [("ternary", absmax), ("binary", signs)])
def test_a_user_s_codes_and_scales_train_survive_packing_and_run_on_every_backend(mode, function):
    model = aquarius.make_lowbit(network(), mode, quantizer=function)
    x = torch.randn(4, 3, 4, 4, generator=seeded())
    codes, scales = function(model[2].weight.detach())
    values = (codes * scales.half().view(-1, 1)).requires_grad_()
    expected = nn.functional.linear(model[:2](x), values, model[2].bias)
    with quantized_ahead(model, torch.float32):
        found = model(x)
    assert torch.equal(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    assert torch.equal(model[2].weight.grad, values.grad)

    aquarius.save_packed(copy.deepcopy(model), "model")
    stored = ModelFile.read(Path("model")).quantized("2", codes.shape, CPU)
    assert torch.equal(stored.codes.float(), codes)
    assert torch.equal(stored.scales, scales.half().flatten())
    for name, backend in BACKENDS.items():
        if not backend.module.obstacle(CPU, torch.float32):
            loaded = aquarius.load_packed("model", name, dtype=torch.float32, into=network())
            assert relative_error(loaded(x), expected) < (
                0.03 if name in ("int8", "native", "w2a8") else 1e-3
            )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("absmax", "must be a function"),
        (lambda g: g.sign(), "two tensors, codes and scales, not Tensor"),
        (lambda g: (g.sign(), 1.0), "not Tensor, float"),
        (lambda g: (g.sign().flatten(), g.amax(1)), r"gave \[896\] and \[7\]"),
        (lambda g: (g.sign(), g.amax()), r"7 scales, and gave \[7, 128\] and \[\]"),
        (lambda g: (2 * g.abs().sign(), g.amax(1)), "the code 2,"),
        (lambda g: (g.abs().sign() / 2, g.amax(1)), "the code 0.5,"),
        (lambda g: (g * torch.nan, g.amax(1)), "the code nan"),
        (lambda g: (absmax(g)[0], g.amax(1)), "code 0, and binary codes are -1 and 1"),
        (lambda g: (g.sign(), g.amax(1) * torch.nan), "not finite"),
        (lambda g: (g.sign(), g.amax(1) + 1e5), "65,504"),
    ],
)
def test_what_no_file_could_hold_is_refused_and_the_module_is_unchanged(function, message):
    model = network()
    with pytest.raises(DiscretaError, match=message):
        aquarius.make_lowbit(model, "binary", quantizer=function)
    assert type(model[0]) is nn.Conv2d


def test_negative_scales_zero_weights_short_groups_and_edits_in_place_give_the_right_weight():
    def low_bit(weight, function, mode="ternary"):
        model = nn.Sequential(nn.Linear(weight.shape[1], 1))
        aquarius.make_lowbit(model, mode, quantizer=function)[0].weight.data.copy_(weight)
        found = model[0].low_bit_weight()
        assert torch.equal(model[0].weight, weight)
        assert (model[0].quantized().scales >= 0).all()
        return found.tolist()[0]

    weight = torch.tensor([[1.0, -3.0]])
    assert low_bit(weight, lambda g: (g.sign(), -g.abs().mean(1))) == [-2, 2]
    assert low_bit(weight, lambda g: (g.sign(), g.abs_().mean(1))) == [2, -2]
    assert low_bit(0 * weight, absmax) == [0, 0]
    assert low_bit(0 * weight, signs, "binary") == [0, 0]
    assert low_bit(0 * weight, lambda g: (g.sign(), g.sum(1) / g.abs().sum(1))) == [0, 0]


def test_recorded_weights_are_packed_with_their_own_quantizer_or_not_at_all():
    model = aquarius.make_lowbit(network(), quantizer=absmax)
    recorded = ModelFile.from_header(Blueprint.of(model).header(), {}).blueprint
    with pytest.raises(DiscretaError, match="quantizer of your own"):
        ModelFile.from_weights(recorded, model.state_dict(), network())
    given = replace(recorded, quantizer=absmax)
    file = ModelFile.from_weights(given, model.state_dict(), network())
    torch.testing.assert_close(file.tensors, ModelFile.from_unet(model).tensors, rtol=0, atol=0)
    again = ModelFile.from_weights(given, file.latent_weights(network(), absmax), network())
    torch.testing.assert_close(again.tensors, file.tensors, rtol=0, atol=0)
