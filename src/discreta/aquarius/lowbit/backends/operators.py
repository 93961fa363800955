"""Kernels as operators of torch, so that `torch.compile` calls them and never looks inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling

Kernel = Callable[..., Tensor]


def is_traced() -> bool:
    """The compiler may have left this frame alone, and still be about to trace the next."""
    return is_compiling() or get_eval_frame_callback() is not None


def operator(empty_output: Kernel) -> Callable[[Kernel], Kernel]:
    """Register a kernel, which takes positional arguments alone, as `discreta::<its name>`.

    `empty_output` takes the same arguments, and gives the result's shape, type and strides.
    """

    def register(kernel: Kernel) -> Kernel:
        name = f"discreta::{kernel.__name__.lstrip('_')}"
        registered = torch.library.custom_op(name, kernel, mutates_args=())
        registered.register_fake(empty_output)

        def call(*arguments: Any) -> Tensor:
            if is_traced():
                return registered(*arguments)
            return kernel(*arguments)  # the dispatcher would cost as much as a small layer

        return call

    return register
