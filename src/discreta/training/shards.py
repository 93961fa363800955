"""Tensors of which each rank holds a run of rows, its shard: torch's `DTensor`s.

These functions take a plain tensor too, as the only shard of itself. They import `DTensor` only
when they meet one, because that takes a second.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _mesh(tensor: Tensor) -> Any:
    return getattr(tensor, "device_mesh", None)


def local(tensor: Any) -> Tensor:
    """Return this rank's rows. They share the tensor's memory."""
    return tensor if _mesh(tensor) is None else tensor.to_local()


def whole(tensor: Any) -> Tensor:
    """Return all the rows. Every rank must ask for them at the same time."""
    return tensor if _mesh(tensor) is None else tensor.full_tensor()


def sharded_like(tensor: Tensor, like: Any) -> Tensor:
    """Return a whole tensor, which every rank has, divided among them as `like` is."""
    if _mesh(like) is None:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def shard_count(tensor: Tensor) -> int:
    return 1 if _mesh(tensor) is None else _mesh(tensor).size()


def on_whole_matrices(function: Callable[[Tensor], Tensor], rows: Tensor, like: Tensor) -> Tensor:
    """Return this rank's rows of `function(matrices)`, given its `rows` [B, r, n] of the matrices.

    The ranks trade their rows for whole matrices, so each does only its share of the work.
    `function` must be indifferent to further rows of zeros, and to further matrices.
    """
    if (ranks := shard_count(like)) == 1:
        return function(rows)

    def traded(parts: Tensor) -> Tensor:
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=_mesh(like).get_group())
        return received

    count, height, width = rows.shape
    each, most = math.ceil(count / ranks), math.ceil(len(like) / ranks)
    padded = rows.new_zeros(ranks * each, most, width)
    padded[:count, :height] = rows
    matrices = traded(padded).unflatten(0, (ranks, each)).transpose(0, 1).flatten(1, 2)
    results = function(matrices).unflatten(1, (ranks, most)).transpose(0, 1)
    return traded(results.contiguous()).flatten(0, 1)[:count, :height]
