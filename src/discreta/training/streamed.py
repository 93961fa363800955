"""Weights that a device computes with, but does not hold."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Streamed(Tensor):
    """It seems to be on `device`, and each operation on it first copies `stored` there.

    So any code can run a model whose weights are mapped from a file, one weight at a time. Only
    `copy_` changes `stored`.
    """

    stored: Tensor

    def __new__(cls, stored: Tensor, device: torch.device) -> "Streamed":
        self = Tensor._make_wrapper_subclass(cls, stored.shape, dtype=stored.dtype, device=device)
        self.stored = stored
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.detach.default:  # as `Parameter` and `state_dict` call it
            return cls(args[0].stored, args[0].device)
        if function is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].stored.copy_(args[1])
            return args[0]
        args, kwargs = tree_map_only(cls, lambda x: x.stored.to(x.device), (args, kwargs or {}))
        return function(*args, **kwargs)
