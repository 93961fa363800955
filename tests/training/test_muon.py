import copy

import pytest
import torch
from support import relative_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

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


class RoundedFactors(TorchDispatchMode):
    """Rounds the factors of each product to so many bits of mantissa, as tensor cores do."""

    def __init__(self, bits):
        super().__init__()
        self.unit = 1 << (23 - bits)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default):
            rounded = [(x.view(torch.int32) + self.unit // 2) & -self.unit for x in args[-2:]]
            args = *args[:-2], *(x.view(torch.float32) for x in rounded)
        return function(*args, **(kwargs or {}))


def largest_singular_value(dtype=torch.float32):
    """Of the updates for gradients in which a few directions dominate, as in real ones."""
    decay = torch.arange(1, 65.0) ** -torch.tensor([1.0, 2, 4])[:, None, None]
    gradients = torch.randn(3, 64, 64) * decay @ torch.randn(3, 64, 192)
    return float(torch.linalg.matrix_norm(orthogonalized(gradients, dtype), 2).max())


@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("bf16", 7)])
def test_an_update_keeps_its_size_when_torch_is_set_to_round_products(precision, bits):
    products = torch.backends.mkldnn.matmul
    before = products.fp32_precision
    with RoundedFactors(bits):
        assert not largest_singular_value() < 1.5  # while the iteration knows of no rounding
        products.fp32_precision = precision
        try:
            assert 1.1 < largest_singular_value() < 1.25
        finally:
            products.fp32_precision = before


def test_an_update_keeps_its_size_in_bf16():
    assert 1.1 < largest_singular_value(torch.bfloat16) < 1.25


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
