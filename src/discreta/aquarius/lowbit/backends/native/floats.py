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
_ALIGNMENT = 64  # that of every tensor that torch allocates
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


def _times(weight: Tensor, bias: Tensor | None, parts: Sequence[Tensor]) -> Tensor:
    first = parts[0]
    out = first.new_empty(len(first), len(weight), *first.shape[2:])
    if not all(map(_is_aligned, (out, *parts))):
        images = zip(*(part.split(1) for part in parts), strict=True)
        return torch.cat([_times(weight, bias, [x.clone() for x in image]) for image in images])
    if not first.is_contiguous():
        out = torch.empty_like(out, memory_format=torch.channels_last)
    weights = weight.split([part.shape[1] for part in parts], 1)
    for number, image in enumerate(out.flatten(2)):
        image[:] = 0 if bias is None else bias[:, None]
        for own, part in zip(weights, parts, strict=True):
            image.addmm_(own, part[number].flatten(1))
    return out


def _is_aligned(images: Tensor) -> bool:
    """The last bits of torch's product depend on where in a cache line its operands start."""
    stride = images.stride(0) * images.itemsize if len(images) > 1 else 0
    return (images.data_ptr() | stride) % _ALIGNMENT == 0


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
    """Return `residual` plus a 3 x 3 convolution, after `norm` and SiLU or after a doubling."""
    x = _channels_last(parts)
    if not fits_winograd(conv) or not x.numel():
        raise ValueError(f"Winograd's convolution cannot run {conv} on {list(x.shape)}")
    kernel, (outputs, inputs) = library.load(), conv.weight.shape[:2]
    residual = None if residual is None else _channels_last([residual])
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


def _channels_last(parts: Sequence[Tensor]) -> Tensor:
    """Return [B, H, W, C]. `torch.cat` is slow for parts whose layouts differ."""
    pixels = [part.permute(0, 2, 3, 1) for part in parts]
    if len(pixels) == 1:
        return pixels[0].contiguous()
    widths = [part.shape[3] for part in pixels]
    out = pixels[0].new_empty(*pixels[0].shape[:3], sum(widths))
    for place, part in zip(out.split(widths, 3), pixels, strict=True):
        place.copy_(part)
    return out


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
