"""Convolutions whose weights are float: a VAE's decoder's, and a converted model's fragile ones.

They take their input in `parts`, which are joined along the channels, and no image's result depends
on its batch. The weights are torch's own, so autograd and `torch.compile` get the stock layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.structs import pointer
from discreta.aquarius.lowbit.backends.swaps import Function, by_image
from discreta.aquarius.lowbit.layers import Layer

_CHANNELS_STEP = 64  # the columns of the widest tile
_CHUNK = 256
_FEW_CHANNELS = 8
_FEWEST_PIXELS = 256  # for fewer, transforming the weights takes longer than the product


def can_run(layer: Any, x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return x.is_cpu and x.dtype == layer.weight.dtype == torch.float32 and x.numel() > 0


def _is_plain(conv: Any, side: int) -> bool:
    geometry = (side, side), (1, 1), (side // 2, side // 2), (1, 1)
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == geometry
        and (conv.groups, conv.padding_mode) == (1, "zeros")
        and conv.bias is not None
        and not conv._modules  # such as a LoRA
    )


def is_pointwise(layer: Any) -> bool:
    return _is_plain(layer, 1) or (type(layer) is nn.Linear and not layer._modules)


def pointwise(layer: Layer, parts: Sequence[Tensor]) -> Tensor:
    """Return a 1 x 1 convolution, or a Linear whose tokens are the pixels. Nothing is joined."""
    return _times(layer.weight.flatten(1), layer.bias, parts)


@torch.compiler.disable
def _times(weight: Tensor, bias: Tensor | None, parts: Sequence[Tensor]) -> Tensor:
    parts = [_dense(part) for part in parts]
    first, last = parts[0], parts[-1]
    inputs = [part.shape[1] for part in parts]
    _check_parts(parts)
    out = _empty(first, len(weight), has_channels_last=not first.is_contiguous())
    weight = weight.contiguous()
    job = structs.Pointwise(
        *map(_operand, (first, last, out)),
        weights=pointer(weight, len(weight), sum(inputs)),
        bias=pointer(bias, len(weight)),
        images=len(first),
        inputs=inputs[0],
        other_inputs=sum(inputs[1:]),
        outputs=len(weight),
    )
    library.load().call("pointwise", job)
    return out


def _check_parts(parts: Sequence[Tensor]) -> None:
    if len(parts) > 2 or len({(len(part), part.shape[2:]) for part in parts}) > 1:
        raise ValueError(f"the native kernel cannot join {[list(part.shape) for part in parts]}")


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()


def _empty(like: Tensor, channels: int, has_channels_last: bool) -> Tensor:
    images, _, *sides = like.shape
    if has_channels_last:
        return like.new_empty(images, *sides, channels).permute(0, 3, 1, 2)
    return like.new_empty(images, channels, *sides)


def _operand(x: Tensor) -> Any:
    """`x` is [B, C, H, W] in either layout, or some of the channels of such a tensor."""
    return structs.operand(x.view(len(x), 1, x.shape[1], -1).mT)


def joined(parts: Sequence[Tensor], has_channels_last: bool) -> Tensor:
    """Return the parts as one tensor in that layout. torch is slow to change a layout."""
    layout = torch.channels_last if has_channels_last else torch.contiguous_format
    if len(parts) == 1 and parts[0].is_contiguous(memory_format=layout):
        return parts[0]
    _check_parts(parts)
    widths = [part.shape[1] for part in parts]
    out = _empty(parts[0], sum(widths), has_channels_last)
    for part, place in zip(map(_dense, parts), out.split(widths, 1), strict=True):
        job = structs.Copy(_operand(part), _operand(place), *part.shape[:2])
        library.load().call("copy_pixels", job)
    return out


def swapped_convolution(
    stock: Function, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`conv2d`. A UNet's first and last have few channels on one side, and are faster as products.

    torch would also reorder their other side's many channels, or leave that to the next layer.
    """
    bias, *geometry = args or (None,)
    sides = [tuple(each) if isinstance(each, Sequence) else each for each in geometry]
    is_thin = (
        not kwargs
        and sides in ([(1, 1)] * 3, [(1, 1)] * 3 + [1])  # the stride, padding, dilation and groups
        and structs.are_plain(input, weight, bias)
        and input.ndim == 4
        and input.numel() > 0
        and weight.shape[1:] == (input.shape[1], 3, 3)
        and min(weight.shape[:2]) <= _FEW_CHANNELS
    )
    if not is_thin:
        return by_image(stock, input, weight, *args, **kwargs)
    outputs, inputs = weight.shape[:2]
    if inputs <= outputs:
        patches = F.unfold(input, 3, padding=1).unflatten(2, input.shape[2:])
        return _times(weight.flatten(1), bias, [patches])
    # What each pixel adds to its nine neighbours.
    terms = _times(weight.flip(2, 3).movedim(1, 3).reshape(-1, inputs), None, [input])
    out = F.fold(terms.flatten(2), input.shape[2:], 3, padding=1)
    return out if bias is None else out.add_(bias[:, None, None])


def fits_winograd(conv: Any) -> bool:
    return _is_plain(conv, 3) and not any(size % _CHANNELS_STEP for size in conv.weight.shape[:2])


def suits_winograd(conv: Any, x: Tensor, upsample: bool = False) -> bool:
    pixels = x.shape[2:].numel() * (4 if upsample else 1)
    return pixels >= _FEWEST_PIXELS and fits_winograd(conv) and can_run(conv, x)


@torch.compiler.disable
def winograd(
    conv: nn.Conv2d,
    parts: Sequence[Tensor],
    norm: nn.GroupNorm | None = None,
    residual: Tensor | None = None,
    upsample: bool = False,
) -> Tensor:
    """Return `residual` plus a 3 x 3 convolution, after `norm` and SiLU or after a doubling.

    The result has its channels last.
    """
    x = joined(parts, has_channels_last=True).permute(0, 2, 3, 1)
    if not fits_winograd(conv) or not x.numel():
        raise ValueError(f"Winograd's convolution cannot run {conv} on {list(x.shape)}")
    kernel, (outputs, inputs) = library.load(), conv.weight.shape[:2]
    if residual is not None:
        residual = joined([residual], has_channels_last=True).permute(0, 2, 3, 1)
    images, (height, width) = len(x), (side << upsample for side in x.shape[1:3])
    source = pointer(x, images, *x.shape[1:3], inputs)
    gain, shift = _affine(kernel, x, norm) if norm else (None, None)
    kernels, weights = conv.weight.contiguous(), x.new_empty(36, outputs, inputs)
    out = x.new_empty(images, height, width, outputs)
    job = structs.Winograd(
        x=source,
        gain=pointer(gain, images, inputs),
        shift=pointer(shift, images, inputs),
        kernels=pointer(kernels, outputs, inputs, 3, 3),
        weights=weights.data_ptr(),
        bias=pointer(conv.bias, outputs),
        residual=pointer(residual, *out.shape),
        out=out.data_ptr(),
        images=images,
        height=height,
        width=width,
        inputs=inputs,
        outputs=outputs,
        upsample=upsample,
    )
    kernel.call("winograd", job)
    return out.permute(0, 3, 1, 2)


def _affine(kernel: library.Library, x: Tensor, norm: nn.GroupNorm) -> tuple[Tensor, Tensor]:
    """Return the gain and shift [B, C] that `norm` comes to for `x` [B, H, W, C]."""
    images, pixels, channels = len(x), x.shape[1:3].numel(), x.shape[3]
    sums = x.new_empty(images, -(-pixels // _CHUNK), 2, channels)
    sizes = (images, pixels, channels, _CHUNK)
    kernel.call("channel_sums", structs.ChannelSums(pointer(x, *x.shape), sums.data_ptr(), *sizes))
    by_group = sums.sum(1, dtype=torch.float64).view(images, 2, norm.num_groups, -1)
    mean, square = (by_group.mean(3, keepdim=True) / pixels).unbind(1)
    gain = (
        norm.weight.view(norm.num_groups, -1) * ((square - mean**2).clamp_min(0) + norm.eps).rsqrt()
    )
    shift = norm.bias.view(norm.num_groups, -1) - mean * gain
    return gain.flatten(1).float(), shift.flatten(1).float()
