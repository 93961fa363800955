"""Weights that are ternary or binary before Discreta sees them."""

import copy

import pytest
import torch
from support import relative_error
from torch import nn

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.layers import learn_scales


def low_bit_like(weight, mode, group_size):
    """Each group has its own scale, which bf16 and fp16 both hold, and its own share of zeros."""
    groups = -(-weight.numel() // group_size)
    codes = torch.randn(groups, group_size).sign()
    if mode == "ternary":
        codes *= torch.rand(groups, group_size) < torch.rand(groups, 1) * 1.2 - 0.1
    scales = (0.01 + torch.rand(groups, 1) / 10).bfloat16()
    return (codes * scales).flatten()[: weight.numel()].view_as(weight)


def network(mode, group_size=128):
    model = nn.Sequential(nn.Conv2d(16, 71, 3, bias=False), nn.Flatten(), nn.Linear(71, 300, False))
    for weight in model.parameters():
        weight.data = low_bit_like(weight, mode, group_size)
    return model


def assert_same_weights(model, original):
    for index in (0, 2):
        assert torch.equal(model[index].low_bit_weight(), original[index].weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("source", "mode"), [("ternary", "ternary"), ("binary", "binary"), ("binary", "ternary")]
)
def test_they_are_kept_exactly_in_the_forward_pass_and_in_the_file(source, mode, dtype):
    original = network(source).to(dtype)
    model = aquarius.make_lowbit(copy.deepcopy(original), mode)
    assert_same_weights(model, original)
    aquarius.save_packed(model, "file")
    packed = aquarius.load_packed("file", "dense", into=network(source))
    assert all(torch.equal(packed[i].weight, original[i].weight.float()) for i in (0, 2))


def test_they_stay_through_a_checkpoint_a_second_call_and_learned_scales():
    original, again = network("ternary"), network("ternary")
    again.load_state_dict(aquarius.make_lowbit(copy.deepcopy(original)).state_dict())
    for change in (aquarius.make_lowbit, aquarius.make_lowbit, learn_scales, aquarius.make_lowbit):
        change(again)
        assert_same_weights(again, original)


def test_training_goes_on_from_them_without_a_jump():
    original, x = network("ternary"), torch.randn(8, 16, 3, 3)
    model = aquarius.make_lowbit(copy.deepcopy(original))
    model(x).square().sum().backward()
    torch.optim.Adam(model.parameters(), 1e-5).step()
    assert 0 < relative_error(model(x), original(x)) < 0.005


@pytest.mark.parametrize(("own", "taken"), [(32, 32), (144, 72), (10**6, 128)])
def test_groups_follow_the_weights_own_scales_or_are_refused(own, taken):
    original = network("binary", own) if own > 1000 else network("ternary", own)
    model = aquarius.make_lowbit(copy.deepcopy(original))
    assert model[0].quantizer.group_size == taken
    assert_same_weights(model, original)
    if taken != 128:
        with pytest.raises(DiscretaError, match=f"ternary already.*give {taken}"):
            aquarius.make_lowbit(original, group_size=128)


def test_ordinary_and_sparse_weights_are_left_as_they_are():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data = torch.diag(torch.rand(64))
    before = copy.deepcopy(model.state_dict())
    assert aquarius.make_lowbit(model)[1].quantizer.group_size == 128
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
