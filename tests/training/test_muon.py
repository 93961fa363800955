import copy

import pytest
import torch
from support import relative_error
from torch import nn

from discreta.training.config import OptimizerSection
from discreta.training.muon import orthogonalized
from discreta.training.optimizers import build_optimizer


@pytest.mark.parametrize("shape", [(32, 32), (16, 144), (96, 24)])
def test_the_iteration_is_its_polynomial_on_the_singular_values(shape):
    matrices = torch.randn(3, *shape)
    matrices[1] = matrices[1, :, :2] @ matrices[1, :2]  # of rank two, as a small batch's gradient
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values /= values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert relative_error(orthogonalized(matrices), left * values[:, None] @ right) < 0.01
    assert not orthogonalized(0 * matrices).any()


def test_hidden_matrices_move_as_under_torch_s_muon_and_the_rest_as_under_its_adamw():
    ours = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 2))
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours)
    hidden = [theirs[1].weight, theirs[2].weight]
    optimizers = [
        build_optimizer(ours, OptimizerSection(name="muon", lr=0.01, weight_decay=0.5)),
        torch.optim.Muon(hidden, 0.01, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs[0].weight, theirs[3].weight], 0.01, weight_decay=0.5),
        torch.optim.AdamW([layer.bias for layer in theirs], 0.01, weight_decay=0),
    ]
    for _ in range(4):
        for own, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            twin.grad = own.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for own, twin, start in zip(*(m.parameters() for m in (ours, theirs, before)), strict=True):
        assert relative_error(own - start, twin - start) < 0.04  # torch's is in bf16


def test_a_convolution_is_a_matrix_in_its_logical_order_whatever_its_memory_format():
    conv, linear = nn.Conv2d(32, 32, 3, bias=False), nn.Linear(288, 32, bias=False)
    linear.weight.data, linear.weight.grad = conv.weight.data.flatten(1) + 0, torch.randn(32, 288)
    conv.weight.grad = linear.weight.grad.view(32, 32, 3, 3).clone()
    for layer in (conv.to(memory_format=torch.channels_last), linear):
        build_optimizer(layer, OptimizerSection(name="muon", lr=0.1)).step()
    torch.testing.assert_close(conv.weight.flatten(1), linear.weight)
