"""Faster forms of torch's functions, for the length of a packed model's call on a CPU.

They reach code that we do not know, such as any transformer's attention or a user's processor.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from discreta.aquarius.lowbit.backend_table import BACKENDS
from discreta.devices import fastest_dtype

Function = Callable[..., Any]
Swaps = Mapping[Function, Function]
"""A swap takes the function that it replaces, and then that function's arguments."""

_HALVES = (torch.bfloat16, torch.float16)
_PRODUCTS = (
    F.linear,
    F.conv2d,
    F.scaled_dot_product_attention,
    torch.baddbmm,
    torch.bmm,
    torch.matmul,
    Tensor.matmul,
)
_FEW_ROWS = 16
MOST_ROWS_ALONE = 64  # for more, the calls would take far longer than the product


class _Swapping(TorchFunctionMode):
    def __init__(self, tables: list[Swaps]) -> None:
        super().__init__()
        self._swapped: dict[Function, Function] = {}
        for table in tables:  # each wraps those before it
            self._swapped |= {
                f: partial(swap, self._swapped.get(f, f)) for f, swap in table.items()
            }

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._swapped.get(function, function)(*args, **kwargs or {})


def swapping(backend: str, device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Use the backend's own swaps, and multiply in float32 if this CPU only emulates `dtype`."""
    if device.type != "cpu" or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return nullcontext()
    own = getattr(BACKENDS[backend].module, "SWAPS", {})
    is_emulated = dtype in _HALVES and dtype != fastest_dtype(device)
    widening: Swaps = dict.fromkeys(_PRODUCTS if is_emulated else (), _in_float32)
    return _Swapping([widening, own]) if widening or own else nullcontext()


def unswapped() -> AbstractContextManager[Any]:
    """For our kernels' own Python, which would pay a microsecond for each look at a tensor."""
    return nullcontext() if torch.compiler.is_compiling() else torch._C.DisableTorchFunction()


def doubled(stock: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`interpolate`. To double an image whose channels come first, torch transposes it twice."""
    given = {
        key: value for key, value in kwargs.items() if value is not None and value is not False
    }
    is_doubling = not args and given == {"scale_factor": 2, "mode": "nearest"}
    fits = input.ndim == 4 and input.dtype == torch.float32 and input.is_contiguous()
    if not (is_doubling and fits):
        return stock(input, *args, **kwargs)
    wide = torch.view_as_real(torch.complex(input, input)).flatten(3)  # `stack` is far slower here
    return torch.stack([wide, wide], 3).flatten(2, 3)


def by_image(stock: Function, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`linear` or `conv2d`, whose last bits in torch depend on the size of the batch.

    Each rounding of activations would enlarge that difference.
    """
    images = len(input) if input.ndim >= weight.ndim and not input.is_nested else 1
    if images < 2 or (input.ndim == 2 and images > MOST_ROWS_ALONE) or "out" in kwargs:
        return stock(input, weight, *args, **kwargs)
    return torch.cat([stock(image, weight, *args, **kwargs) for image in input.split(1)])


def _in_float32(function: Function, *args: Any, **kwargs: Any) -> Any:
    first = next(iter([*args, *kwargs.values()]))
    # For a few rows, copying the weight would take longer than the product.
    is_short = function is F.linear and first.shape[:-1].numel() <= _FEW_ROWS
    if first.dtype not in _HALVES or is_short or "out" in kwargs:
        return function(*args, **kwargs)

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == first.dtype else value

    options = {key: widened(value) for key, value in kwargs.items()}
    return function(*map(widened, args), **options).to(first.dtype)
