"""A VAE decoder's blocks on Winograd's convolution, which keeps their float weights and results.

They read the stock layers' weights at each call, and on another device or type run as stock.
"""

from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.native import library, structs
from discreta.aquarius.lowbit.backends.native.stand_ins import StandIn
from discreta.aquarius.lowbit.backends.native.structs import pointer
from discreta.aquarius.networks.fused_unet import is_plain_resnet

_CHANNELS_STEP = 64  # the columns of the widest tile
_CHUNK = 256


class WinogradResnet(StandIn, ResnetBlock2D):
    stock = ResnetBlock2D

    @staticmethod
    def covers(block: Any) -> bool:
        is_untimed = block.time_emb_proj is None
        return is_untimed and is_plain_resnet(block) and _fits(block.conv1) and _fits(block.conv2)

    def forward(
        self, input_tensor: Tensor, temb: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if temb is not None or args or kwargs or not _can_run(self, input_tensor):
            return super().forward(input_tensor, temb, *args, **kwargs)
        x = input_tensor.contiguous(memory_format=torch.channels_last)
        hidden = convolve(self.conv1, x, self.norm1)
        skip = x if self.conv_shortcut is None else self.conv_shortcut(x)
        return convolve(self.conv2, hidden, self.norm2, skip)


class WinogradUpsample(StandIn, Upsample2D):
    """The enlarged image is never made: the convolution reads each pixel four times."""

    stock = Upsample2D

    @staticmethod
    def covers(block: Any) -> bool:
        return block.interpolate and block.norm is None and _fits(block.conv)

    def forward(
        self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if output_size is not None or args or kwargs or not _can_run(self, hidden_states):
            return super().forward(hidden_states, output_size, *args, **kwargs)
        return convolve(self.conv, hidden_states, upsample=True)


@torch.compiler.disable
def convolve(
    conv: nn.Conv2d,
    x: Tensor,
    norm: nn.GroupNorm | None = None,
    residual: Tensor | None = None,
    upsample: bool = False,
) -> Tensor:
    """Return `residual` plus the convolution of `x`, after `norm` and SiLU or after doubling it."""
    if not _fits(conv) or not x.numel():
        raise ValueError(f"Winograd's convolution cannot run {conv} on {list(x.shape)}")
    kernel, (outputs, inputs) = library.load(), conv.weight.shape[:2]
    x = x.permute(0, 2, 3, 1).contiguous()
    residual = None if residual is None else residual.permute(0, 2, 3, 1).contiguous()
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


def _fits(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        == ((3, 3), (1, 1), (1, 1), (1, 1))
        and (conv.groups, conv.padding_mode) == (1, "zeros")
        and conv.bias is not None
        and not conv._modules  # such as a LoRA
        and not any(size % _CHANNELS_STEP for size in conv.weight.shape[:2])
    )


def _can_run(block: StandIn, x: Tensor) -> bool:
    """The weights are torch's own, so `torch.compile` can have the stock block."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return x.is_cpu and x.dtype == torch.float32 and block.can_fuse()
