"""Restoring shards with `torch.distributed.checkpoint`, from a checkpoint of whole tensors.

torch works out which rows each rank needs, on any number of ranks. Its own readers would unpickle
an index, or merge all the files of a folder, so this one takes mapped, verified tensors.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future


def load_shards(shards: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Fill each of `shards` in place. Only this rank's rows go to its device."""
    dcp.load(dict(shards), storage_reader=_WholeTensors({key: stored[key] for key in shards}))


class _WholeTensors(dcp.FileSystemReader):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__("")
        self.tensors = tensors

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        described = {key: _one_chunk(tensor) for key, tensor in self.tensors.items()}
        return dcp.Metadata(dict(described), storage_data={})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            ranges = zip(item.storage_offsets, item.lengths, strict=True)
            part = tuple(slice(start, start + length) for start, length in ranges)
            planner.resolve_tensor(item).copy_(self.tensors[item.storage_index.fqn][part])
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _one_chunk(tensor: Tensor) -> dcp.TensorStorageMetadata:
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * tensor.ndim), tensor.shape)
    return dcp.TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, [chunk])
