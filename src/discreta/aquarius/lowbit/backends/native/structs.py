"""The structs of `csrc/`, field for field, and the one way in which a tensor becomes a pointer."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def pointer(tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int | None:
    """Return the address of a dense CPU tensor of exactly this shape and type, or raise."""
    if tensor is None:
        return None
    if not (
        tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()
    ):
        raise ValueError(
            f"the native kernel needs a contiguous {dtype} tensor of shape {list(shape)} on the "
            f"CPU, and got {tensor.dtype} {list(tensor.shape)} with strides "
            f"{list(tensor.stride())} on {tensor.device}"
        )
    return tensor.data_ptr()


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether each is None or an ordinary float32 tensor on the CPU, unseen by autograd."""
    return all(
        type(x) in (Tensor, torch.nn.Parameter)
        and (x.dtype, x.layout, x.is_cpu, x.is_nested)
        == (torch.float32, torch.strided, True, False)
        and not (x.requires_grad and torch.is_grad_enabled())
        for x in tensors
        if x is not None
    )


def for_each_image(tensor: Tensor, images: int, count: int) -> tuple[int | None, int]:
    """Return the address of values [count] or [images or 1, count], and the images' stride."""
    if tensor.ndim == 1:
        return pointer(tensor, count), 0
    if tensor.shape[0] == 1:
        return pointer(tensor, 1, count), 0
    return pointer(tensor, images, count), count


def operand(x: Tensor, turns: Tensor | None = None) -> Any:
    """Return the struct for `x` [B, heads, tokens, width]."""
    strides = [1 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]
    tokens, width = x.shape[2:]
    if x.dtype != torch.float32 or not x.is_cpu or 1 not in strides[2:]:
        raise ValueError(
            "the native kernel needs float32 on the CPU, with adjacent tokens or channels, and got "
            f"{x.dtype} with strides {strides} on {x.device}"
        )
    return Operand(x.data_ptr(), pointer(turns, 2, width, tokens), tokens, *strides)


def _struct(*groups: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Job", (Structure,), {"_fields_": fields})


Levels = _struct(
    (c_void_p, "bytes scales zeros loud loud_values"),
    (c_int64, "images channels pixels stride run"),
)
Rounding = _struct(
    (c_void_p, "x other gain shift moments"),
    (Levels, "out"),
    (c_int64, "split gain_stride groups silu channels_last half_width"),
    (c_double, "epsilon loud_ratio"),
)
Axis = _struct((c_int64, "input output kernel stride padding dilation"))
Product = _struct(
    (Levels, "levels"),
    (c_void_p, "codes scales row_terms"),  # these two lines are the struct `Weights`
    (c_int64, "rows width block span passes is_folded"),
    (c_void_p, "bias shift gain residual out"),
    (Axis, "y x"),
    (c_int64, "shift_stride gain_stride first_row outputs gate channels_last"),
)
Operand = _struct((c_void_p, "data turns"), (c_int64, "tokens image head token channel"))
Attention = _struct(
    (Operand, "queries keys values out"),
    (c_void_p, "bias rounded ranges"),
    (c_int64, "images heads width"),
    (c_double, "scale epsilon"),
)
Pointwise = _struct(
    (Operand, "x other out"),
    (c_void_p, "weights bias"),
    (c_int64, "images inputs other_inputs outputs"),
)
Copy = _struct((Operand, "source target"), (c_int64, "images channels"))
Winograd = _struct(
    (c_void_p, "x gain shift kernels weights bias residual out"),
    (c_int64, "images height width inputs outputs upsample"),
)
ChannelSums = _struct((c_void_p, "x out"), (c_int64, "images pixels channels chunk"))
RowsProduct = _struct((c_void_p, "x weights bias out"), (c_int64, "count inputs outputs is_half"))
