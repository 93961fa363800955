"""diffusers' residual and transformer blocks, with the work between their layers fused away.

A VAE's decoder has the same residual blocks and upsamplers, and keeps its float weights.

A fused block keeps the stock one's layers and names. One whose options the kernels do not cover
stays as it is, and a call with arguments that they do not cover runs the stock code.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.unets.unet_2d_blocks import UpBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.backends.native import floats, structs
from discreta.aquarius.lowbit.backends.native.attention import attend_pixels
from discreta.aquarius.lowbit.backends.native.layer import NativeLayer
from discreta.aquarius.lowbit.backends.native.replay import replayed
from discreta.aquarius.lowbit.backends.native.stand_ins import StandIn
from discreta.aquarius.lowbit.backends.swaps import unswapped
from discreta.aquarius.lowbit.layers import Layer


def _is_affine(norm: Any, kind: type[nn.Module]) -> bool:
    return type(norm) is kind and {"weight", "bias"} <= dict(norm.named_parameters()).keys()


class FusedResnet(StandIn, ResnetBlock2D):
    """Each convolution may be low-bit or float, as a converted model keeps its fragile ones."""

    stock = ResnetBlock2D
    replaceable = ("time_emb_proj",)

    @staticmethod
    def covers(block: Any) -> bool:
        convs = block.conv1, block.conv2
        return (
            type(block.nonlinearity) is nn.SiLU
            and _is_affine(block.norm1, nn.GroupNorm)
            and _is_affine(block.norm2, nn.GroupNorm)
            and (block.upsample, block.downsample, block.output_scale_factor) == (None, None, 1)
            and (block.time_embedding_norm == "default" or block.time_emb_proj is None)
            and any(isinstance(conv, NativeLayer) or floats.fits_winograd(conv) for conv in convs)
        )

    def forward(
        self, input_tensor: Tensor, temb: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if args or kwargs or not self.can_fuse():
            return super().forward(input_tensor, temb, *args, **kwargs)
        return self.fused(input_tensor, temb)

    def fused(self, x: Tensor, temb: Tensor | None, joined: Tensor | None = None) -> Tensor:
        """The channels of `joined` follow those of `x`."""
        project = self.time_emb_proj
        if project is None:
            return replayed(self, self._shifted, x, joined, None)
        time = temb if self.skip_time_act else self.nonlinearity(temb)
        if isinstance(project, PackedLayer):
            return replayed(self, self._timed, x, joined, time)
        return replayed(self, self._shifted, x, joined, project(time), unused=[project])

    def _timed(self, x: Tensor, joined: Tensor | None, time: Tensor) -> Tensor:
        return self._shifted(x, joined, self.time_emb_proj(time))

    def _shifted(self, x: Tensor, joined: Tensor | None, shift: Tensor | None) -> Tensor:
        seen = (x,) if joined is None else (x, joined)
        hidden = _convolved(self.conv1, seen, self.norm1, shift)
        skip = x if self.conv_shortcut is None else _convolved(self.conv_shortcut, seen)
        out = _convolved(self.conv2, (hidden,), self.norm2, residual=skip)
        # A VAE's decoder has no time, and only float layers, which are fastest with channels last.
        return (out if shift is None else _channels_first(out)).to(x.dtype)


def _channels_first(x: Tensor) -> Tensor:
    if x.is_contiguous() or torch.compiler.is_compiling() or not structs.are_plain(x):
        return x
    return floats.joined([x], has_channels_last=False)


def _convolved(
    conv: Any,
    parts: tuple[Tensor] | tuple[Tensor, Tensor],
    norm: nn.GroupNorm | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Return `residual + shift + conv(silu(norm(x)))`, where `x` joins the channels of `parts`."""
    if isinstance(conv, NativeLayer):
        with unswapped():
            first = _channels_first(parts[0].float())
            seen = first if len(parts) == 1 else (first, parts[1].float())
            rounded = conv.round(seen, norm, silu=norm is not None)
            return conv.multiply(rounded, shift, None if residual is None else residual.float())
    if norm is None and floats.is_pointwise(conv) and floats.can_run(conv, parts[0]):
        out = floats.pointwise(conv, parts)
    elif norm is not None and floats.suits_winograd(conv, parts[0]):
        out = floats.winograd(conv, parts, norm, residual)
    else:
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        out = conv(x if norm is None else F.silu(norm(x.to(norm.weight.dtype))))
        out = out if residual is None else residual + out
    return out if shift is None else out.add_(shift[..., None, None])


class FusedUpBlock(StandIn, UpBlock2D):
    """Its residual blocks read the skip connections where they are, and not from a joined copy."""

    stock = UpBlock2D
    replaceable = ("time_emb_proj",)

    @staticmethod
    def covers(block: Any) -> bool:
        return all(type(r) is FusedResnet and r.conv_shortcut is not None for r in block.resnets)

    def forward(
        self,
        hidden_states: Tensor,
        res_hidden_states_tuple: tuple[Tensor, ...],
        temb: Tensor | None = None,
        upsample_size: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        has_freeu = getattr(self, "s1", None)
        if args or kwargs or has_freeu or not self.can_fuse():
            given = hidden_states, res_hidden_states_tuple, temb, upsample_size
            return super().forward(*given, *args, **kwargs)
        for number, resnet in enumerate(self.resnets, 1):
            hidden_states = resnet.fused(hidden_states, temb, res_hidden_states_tuple[-number])
        for upsampler in self.upsamplers or ():
            hidden_states = upsampler(hidden_states, upsample_size)
        return hidden_states


class FusedUpsample(StandIn, Upsample2D):
    """The enlarged image is never made in float."""

    stock = Upsample2D

    @staticmethod
    def covers(block: Any) -> bool:
        is_plain = isinstance(block.conv, NativeLayer | nn.Conv2d) and block.norm is None
        return is_plain and block.interpolate

    def forward(
        self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if output_size is None and not args and not kwargs and self.can_fuse():
            conv = self.conv
            if isinstance(conv, NativeLayer) and not conv.is_pointwise and not conv._modules:
                return replayed(self, self._fused, hidden_states)
            if floats.suits_winograd(conv, hidden_states, upsample=True):
                return floats.winograd(conv, (hidden_states,), upsample=True)
        return super().forward(hidden_states, output_size, *args, **kwargs)

    def _fused(self, x: Tensor) -> Tensor:
        with unswapped():
            return self.conv.multiply(self.conv.round(x.float(), doubled=True)).to(x.dtype)


class FusedAttention(StandIn, Attention):
    """The self-attention over pixels that unconditional UNets have."""

    stock = Attention

    @staticmethod
    def covers(block: Any) -> bool:
        return (
            _is_affine(block.group_norm, nn.GroupNorm)
            and block.residual_connection
            and _is_plain_attention(block)
            and any(isinstance(layer, NativeLayer) for layer in _projections(block))
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        others = (*args, *(value for key, value in kwargs.items() if key != "temb"))
        kept = (layer for layer in _projections(self) if not isinstance(layer, NativeLayer))
        is_usual = (
            hidden_states.ndim == 4
            and all(value is None for value in others)
            and type(self.processor) is AttnProcessor2_0
            and self.can_fuse()
            and all(floats.can_run(layer, hidden_states) for layer in kept)
        )
        if not is_usual:
            return super().forward(hidden_states, *args, **kwargs)
        with unswapped():
            x = hidden_states.float().contiguous()
            return replayed(self, self._fused, x).to(hidden_states.dtype)

    def _fused(self, x: Tensor) -> Tensor:
        return _attention(self, x, self.group_norm)


class FusedTransformer(StandIn, Transformer2DModel):
    """Its tokens stay in the image's layout throughout, so nothing is transposed."""

    stock = Transformer2DModel
    replaceable = ("attn2.to_k", "attn2.to_v")

    @staticmethod
    def covers(block: Any) -> bool:
        layers = (m for m in block.modules() if isinstance(m, PackedLayer | Layer))
        return (
            block.is_input_continuous
            and _is_affine(block.norm, nn.GroupNorm)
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
        context = encoder_hidden_states
        bias = encoder_attention_mask
        blocks = self.transformer_blocks
        is_usual = (
            not args
            and not any(isinstance(value, Tensor) or value for value in kwargs.values())
            and context is not None
            and (bias is None or bias.shape == (context.shape[0], 1, context.shape[1]))
            and self.can_fuse()
            and all(
                type(a.processor) is AttnProcessor2_0 for b in blocks for a in (b.attn1, b.attn2)
            )
        )
        if context is None or not is_usual:
            options = {**kwargs, "encoder_attention_mask": bias, "return_dict": return_dict}
            return super().forward(hidden_states, context, *args, **options)
        with unswapped():
            bias = None if bias is None else bias[:, 0].float().contiguous()
            x = hidden_states.float().contiguous()
            readers = self._text_readers()
            if all(isinstance(to, NativeLayer) for to in readers):
                out = replayed(self, self._reading, x, bias, context.float())
            else:
                texts = (to(context).float() for to in readers)
                out = replayed(self, self._fused, x, bias, *texts, unused=readers)
            out = out.to(hidden_states.dtype)
        return Transformer2DModelOutput(sample=out) if return_dict else (out,)

    def _text_readers(self) -> list[nn.Module]:
        return [to for b in self.transformer_blocks for to in (b.attn2.to_k, b.attn2.to_v)]

    def _reading(self, x: Tensor, bias: Tensor | None, context: Tensor) -> Tensor:
        return self._fused(x, bias, *(to(context) for to in self._text_readers()))

    def _fused(self, skip: Tensor, bias: Tensor | None, *texts: Tensor) -> Tensor:
        """`texts` are each block's keys and values."""
        x = self.proj_in.multiply(self.proj_in.round(skip, self.norm))
        for number, block in enumerate(self.transformer_blocks):
            x = _attention(block.attn1, x, block.norm1)
            x = _attention(block.attn2, x, block.norm2, texts[2 * number : 2 * number + 2], bias)
            up, down = block.ff.net[0].proj, block.ff.net[2]
            x = down.multiply(
                down.round(up.multiply(up.round(x, block.norm3), gated="geglu")), residual=x
            )
        return self.proj_out.multiply(self.proj_out.round(x), residual=skip)


def _attention(
    layer: Any,
    x: Tensor,
    norm: nn.GroupNorm | nn.LayerNorm,
    text: tuple[Tensor, ...] = (),
    bias: Tensor | None = None,
) -> Tensor:
    """Return `x` plus its attention to the keys and values of a `text`, or to itself."""
    *makers, out = _projections(layer)
    native = next(to for to in (*makers, out) if isinstance(to, NativeLayer))
    rounded = native.round(x, norm)

    def operand(to: Any) -> Tensor:
        if isinstance(to, NativeLayer):
            return to.multiply(rounded)
        return floats.pointwise(to, [rounded.exact()])

    operands = [operand(layer.to_q), *text] if text else [operand(to) for to in makers]
    mixed = attend_pixels(native.library.path, operands, layer.heads, layer.scale, bias=bias)
    if isinstance(out, NativeLayer):
        return out.multiply(out.round(mixed), residual=x)
    return floats.pointwise(out, [mixed]).add_(x)


def _projections(layer: Any) -> tuple[Any, ...]:
    return layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]


def _is_plain(block: Any) -> bool:
    """Whether a transformer block is self-attention, cross-attention and GEGLU, and no more."""
    return (
        type(block) is BasicTransformerBlock
        and block.norm_type == "layer_norm"
        and all(_is_affine(n, nn.LayerNorm) for n in (block.norm1, block.norm2, block.norm3))
        and block.pos_embed is None
        and block.attn2.is_cross_attention
        and not block.only_cross_attention
        and not hasattr(block, "fuser")
        and all(
            _is_plain_attention(a) and a.group_norm is None and not a.residual_connection
            for a in (block.attn1, block.attn2)
        )
        and [type(layer) for layer in block.ff.net] == [GEGLU, nn.Dropout, NativeLayer]
    )


def _is_plain_attention(layer: Any) -> bool:
    extras = (layer.spatial_norm, layer.norm_q, layer.norm_k, layer.norm_cross)
    return (
        all(extra is None for extra in (*extras, layer.added_kv_proj_dim))
        and layer.rescale_output_factor == 1
        and all(
            isinstance(to, NativeLayer) or floats.is_pointwise(to) for to in _projections(layer)
        )
    )
