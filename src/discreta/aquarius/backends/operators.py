"""Kernels as operators of torch, so that `torch.compile` calls them and never looks inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Tensor]


def operator(empty_output: Kernel) -> Callable[[Kernel], Kernel]:
    """Register a kernel, which takes positional arguments alone, as `discreta::<its name>`.

    `empty_output` takes the same arguments, and gives the result's shape, type and strides.
    """

    def register(kernel: Kernel) -> Kernel:
        name = f"discreta::{kernel.__name__.lstrip('_')}"
        registered = torch.library.custom_op(name, kernel, mutates_args=())
        registered.register_fake(empty_output)
        # Eager calls go round the dispatcher, which costs as much as a small layer.
        direct = torch.compiler.disable(kernel)

        def call(*arguments: Any) -> Tensor:
            if torch.compiler.is_compiling():
                return registered(*arguments)
            return direct(*arguments)

        return call

    return register
