import copy

import pytest
import torch
from support import DEVICES
from torch import nn

from discreta.aquarius.lowbit.selection import make_lowbit
from discreta.devices import autocast, resolve_device
from discreta.training.streamed import Streamed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_model_of_streamed_weights_computes_as_one_on_the_device(device, dtype):
    device = resolve_device(device)
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), nn.Flatten(2), block)
    model = make_lowbit(layers, "ternary", 32).eval()
    streamed, stored = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    weights = {name: Streamed(weight, device) for name, weight in stored.items()}
    streamed.load_state_dict(weights, assign=True)
    x = torch.randn(2, 3, 4, 8).to(device)
    with autocast(device, dtype):
        torch.testing.assert_close(streamed(x), model.to(device)(x))
    assert {(type(w), w.device) for w in streamed.parameters()} == {(Streamed, device)}
    torch.testing.assert_close({k: w.cpu().clone() for k, w in weights.items()}, stored)
