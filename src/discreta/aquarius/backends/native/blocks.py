"""diffusers' residual and transformer blocks, with the work between their layers fused away.

A fused block keeps the stock one's layers and names. One whose options the kernels do not cover
stays as it is, and so does a call with arguments that they do not.
"""

from typing import Any

import torch
from diffusers.models.activations import GEGLU
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor, nn

from discreta.aquarius.backends.base import HalfLayer, PackedLayer
from discreta.aquarius.backends.native import library, structs
from discreta.aquarius.backends.native.attention import attend
from discreta.aquarius.backends.native.layer import NativeLayer
from discreta.aquarius.backends.native.structs import pointer
from discreta.aquarius.lowbit.layers import Layer

_FEW_ROWS = 32


class StandIn:
    """The base of a subclass that takes the place of a stock block, and computes the same."""

    stock: type

    def __init__(self, block: nn.Module) -> None:
        vars(self).update(vars(block))

    @staticmethod
    def covers(block: Any) -> bool:
        raise NotImplementedError


def swap_blocks(model: nn.Module, *kinds: Any) -> None:
    for name, block in list(model.named_modules())[1:]:
        for kind in kinds:
            if type(block) is kind.stock and kind.covers(block):
                model.set_submodule(name, kind(block))


def restore_blocks(model: nn.Module) -> None:
    for name, block in list(model.named_modules()):
        if isinstance(block, StandIn):
            stock: nn.Module = object.__new__(block.stock)
            vars(stock).update(vars(block))
            model.set_submodule(name, stock)


def is_plain_resnet(block: Any) -> bool:
    return (
        isinstance(block.nonlinearity, nn.SiLU)
        and (block.upsample, block.downsample, block.output_scale_factor) == (None, None, 1)
        and (block.time_embedding_norm == "default" or block.time_emb_proj is None)
    )


class HalfLinear(StandIn, HalfLayer):
    """An unquantized Linear, which for a few rows reads its 16-bit weights as they are."""

    stock = HalfLayer

    @staticmethod
    def covers(block: Any) -> bool:
        return not block.is_conv and block.shape[1] % 32 == 0

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2 or len(x) > _FEW_ROWS:
            return super().forward(x)
        x, (outputs, inputs) = x.contiguous(), self.shape
        out = x.new_empty(len(x), outputs)
        weights, bias = (
            pointer(self.weight, outputs, inputs, dtype=torch.float16),
            pointer(self.bias, outputs),
        )
        job = structs.HalfProduct(
            pointer(x, len(x), inputs), weights, bias, out.data_ptr(), len(x), inputs, outputs
        )
        library.load().call("half_product", job)
        return out


class FusedResnet(StandIn, ResnetBlock2D):
    stock = ResnetBlock2D

    @staticmethod
    def covers(block: Any) -> bool:
        layers = (block.conv1, block.conv2, block.conv_shortcut or block.conv2)
        return is_plain_resnet(block) and all(isinstance(layer, NativeLayer) for layer in layers)

    def forward(self, input_tensor: Tensor, temb: Tensor | None = None) -> Tensor:
        x, shift = input_tensor.contiguous(), None
        if self.time_emb_proj is not None:
            shift = self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))
        hidden = self.conv1.multiply(self.conv1.round(x, self.norm1, silu=True), shift)
        skip = x if self.conv_shortcut is None else self.conv_shortcut(x)
        return self.conv2.multiply(self.conv2.round(hidden, self.norm2, silu=True), residual=skip)


class FusedAttention(StandIn, Attention):
    """The self-attention over pixels that unconditional UNets have."""

    stock = Attention

    @staticmethod
    def covers(block: Any) -> bool:
        extras = (block.spatial_norm, block.norm_q, block.norm_k, block.added_kv_proj_dim)
        return (
            block.group_norm is not None
            and all(extra is None for extra in extras)
            and (block.residual_connection, block.rescale_output_factor) == (True, 1)
            and all(
                isinstance(layer, NativeLayer)
                for layer in (block.to_q, block.to_k, block.to_v, block.to_out[0])
            )
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        others = (*args, *(value for key, value in kwargs.items() if key != "temb"))
        is_usual = hidden_states.ndim == 4 and all(value is None for value in others)
        if not is_usual or type(self.processor) is not AttnProcessor2_0:
            return super().forward(hidden_states, *args, **kwargs)
        return _attention(self, hidden_states.contiguous(), self.group_norm)


class FusedTransformer(StandIn, Transformer2DModel):
    """Its tokens stay in the image's layout throughout, so nothing is transposed."""

    stock = Transformer2DModel

    @staticmethod
    def covers(block: Any) -> bool:
        layers = (m for m in block.modules() if isinstance(m, PackedLayer | Layer))
        return (
            block.is_input_continuous
            and all(isinstance(layer, NativeLayer) for layer in layers)
            and all(map(_is_plain, block.transformer_blocks))
        )

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        *args: Any,
        encoder_attention_mask: Tensor | None = None,
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        context, bias, blocks = (
            encoder_hidden_states,
            encoder_attention_mask,
            self.transformer_blocks,
        )
        processors = {type(a.processor) for block in blocks for a in (block.attn1, block.attn2)}
        is_usual = (
            context is not None
            and not args
            and not any(isinstance(value, Tensor) or value for value in kwargs.values())
            and (bias is None or bias.shape == (len(context), 1, context.shape[1]))
            and processors == {AttnProcessor2_0}
        )
        if not is_usual:
            options = {**kwargs, "encoder_attention_mask": bias, "return_dict": return_dict}
            return super().forward(hidden_states, context, *args, **options)
        skip, bias = hidden_states.contiguous(), None if bias is None else bias[:, 0].contiguous()
        x = self.proj_in.multiply(self.proj_in.round(skip, self.norm))
        for block in blocks:
            x = _attention(block.attn1, x, block.norm1)
            x = _attention(block.attn2, x, block.norm2, context, bias)
            up, down = block.ff.net[0].proj, block.ff.net[2]
            x = down.multiply(
                down.round(up.multiply(up.round(x, block.norm3), gated=True)), residual=x
            )
        out = self.proj_out.multiply(self.proj_out.round(x), residual=skip)
        return Transformer2DModelOutput(sample=out) if return_dict else (out,)


def _attention(
    layer: Any,
    x: Tensor,
    norm: nn.GroupNorm | nn.LayerNorm,
    context: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `x` plus its attention to `context`, or without one to itself."""
    rounded, out = layer.to_q.round(x, norm), layer.to_out[0]
    keys, values = (
        to.multiply(rounded) if context is None else _projected(to, context)
        for to in (layer.to_k, layer.to_v)
    )
    queries = layer.to_q.multiply(rounded)
    mixed = attend(out.library, queries, keys, values, layer.heads, layer.scale, bias)
    return out.multiply(out.round(mixed), residual=x)


def _projected(layer: nn.Module, context: Tensor) -> Tensor:
    """Return a layer's output for `context` [B, T, C], with the channels before the tokens."""
    if isinstance(layer, NativeLayer):
        return layer.multiply(layer.round(context.mT[:, :, None]))
    return layer(context).mT.contiguous()  # such as one that was computed ahead


def _is_plain(block: Any) -> bool:
    """Whether a transformer block is self-attention, cross-attention and GEGLU, and no more."""
    return (
        block.norm_type == "layer_norm"
        and block.norm1.elementwise_affine
        and block.attn2 is not None
        and block.attn2.is_cross_attention
        and not block.only_cross_attention
        and not hasattr(block, "fuser")
        and isinstance(block.ff.net[0], GEGLU)
    )
