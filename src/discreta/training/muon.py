"""Muon (Jordan et al., 2024): momentum, made orthogonal, for a network's hidden matrices.

torch's own takes no convolutions, goes through the matrices one by one, and computes in bf16,
which most CPUs emulate slowly.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from discreta.training.shards import local, on_whole_matrices, shard_count

_SMALLEST_SIDE = 32
_MOST_AT_ONCE = 2**25
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.9


def is_hidden_matrix(parameter: Tensor) -> bool:
    """A layer with few inputs or outputs is a network's first or last, and does better on AdamW."""
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= _SMALLEST_SIDE


def orthogonalized(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return matrices [B, m, n] with their singular values moved to about 1, by Newton-Schulz.

    Each iteration multiplies X by a polynomial in XXᵀ. With float32's precision they can all work
    at that small size, and touch the wide matrix only twice. With less, rounding gives XXᵀ negative
    eigenvalues, which would grow without bound, so each iteration forms it anew.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, dtype).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype)
    at_once = _ITERATIONS if _has_float32_products(x) else 1
    for _ in range(_ITERATIONS // at_once):
        x = _polynomial(x @ x.mT, at_once) @ x
    return x.to(matrices.dtype)


def _has_float32_products(x: Tensor) -> bool:
    """A global setting lets torch round the factors of a float32 product to TF32 or bf16."""
    backend: Any = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return x.dtype == torch.float32 and backend.matmul.fp32_precision in ("none", "ieee")


def _polynomial(gram: Tensor, iterations: int) -> Tensor:
    """Return the matrix by which so many iterations multiply X, from XXᵀ."""
    a, b, c = _QUINTIC
    factors = []
    for remaining in reversed(range(iterations)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        if remaining:
            gram = factor @ gram @ factor
    return reduce(lambda product, factor: factor @ product, factors)


class Muon(Optimizer):
    """Steps `matrices` itself, and has `others` step the remaining parameters.

    The updates have the size of AdamW's (Liu et al., 2025), so one learning rate serves both.
    In a run whose `dtype` is bf16, a GPU iterates in that type too, on its tensor cores.
    """

    def __init__(
        self, matrices: Sequence[Tensor], weight_decay: float, others: Optimizer, dtype: torch.dtype
    ) -> None:
        own = {"params": list(matrices), "weight_decay": weight_decay}
        super().__init__([own, *others.param_groups], others.defaults)
        self.others = others
        others.state = self.state
        self.dtype = dtype if matrices[0].is_cuda and dtype == torch.bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.others.step()
        group, by_shape = self.param_groups[0], defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for shape, alike in by_shape.items():
            count = max(1, _MOST_AT_ONCE // shape.numel()) * shard_count(alike[0])
            for start in range(0, len(alike), count):
                self._update(alike[start : start + count], group["lr"], group["weight_decay"])

    def _update(self, parameters: list[Any], lr: float, weight_decay: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        weights = [local(parameter) for parameter in parameters]
        gradients = [local(parameter.grad) for parameter in parameters]
        momenta = [local(self.state[parameter]["momentum"]) for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        ahead = torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM))  # Nesterov's
        rows, like = ahead.flatten(2), parameters[0]
        updates = on_whole_matrices(partial(orthogonalized, dtype=self.dtype), rows, like)
        if weight_decay:
            torch._foreach_mul_(weights, 1 - lr * weight_decay)
        size = 0.2 * math.sqrt(max(len(like), rows.shape[2]))
        torch._foreach_add_(weights, updates.reshape(ahead.shape).unbind(), alpha=-lr * size)
