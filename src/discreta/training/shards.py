"""Tensors of which each rank holds a run of rows, its shard: torch's `DTensor`s.

These functions take a plain tensor too, as the only shard of itself. They import torch's code for
shards only when they meet one, because that takes a second.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return this rank's rows. They share the tensor's memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Return all the rows. Every rank must ask for them at the same time."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def fill(targets: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Copy into each target its rows of the whole, stored tensor. Every rank takes part."""
    if any(map(is_sharded, targets.values())):
        from discreta.training.resharding import load_shards

        load_shards(targets, stored)
    else:
        for key, target in targets.items():
            target.copy_(stored[key])


def shard_count(tensor: Any) -> int:
    return tensor.device_mesh.size() if is_sharded(tensor) else 1


def on_whole_matrices(function: Callable[[Tensor], Tensor], rows: Tensor, like: Any) -> Tensor:
    """Return this rank's rows of `function(matrices)`, given its `rows` [B, r, n] of the matrices.

    The ranks trade their rows for whole matrices, so each does only its share of the work.
    `function` must be indifferent to further rows of zeros, and to further matrices.
    """
    if (ranks := shard_count(like)) == 1:
        return function(rows)

    def traded(parts: Tensor) -> Tensor:
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=like.device_mesh.get_group())
        return received

    count, height, width = rows.shape
    each, most = math.ceil(count / ranks), math.ceil(len(like) / ranks)
    padded = rows.new_zeros(ranks * each, most, width)
    padded[:count, :height] = rows
    matrices = traded(padded).unflatten(0, (ranks, each)).transpose(0, 1).flatten(1, 2)
    results = function(matrices).unflatten(1, (ranks, most)).transpose(0, 1)
    return traded(results.contiguous()).flatten(0, 1)[:count, :height]
