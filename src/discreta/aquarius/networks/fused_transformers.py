"""The blocks of our DiT and of diffusers' FLUX.2, with the work between their layers fused away.

Inside a block the tokens are the pixels of [B, C, 1, T]. It returns a transposed view of that, so
the next block transposes nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_flux2 as flux2
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.native.activations import Rounded
from discreta.aquarius.lowbit.backends.native.attention import attend_pixels, rotary_turns
from discreta.aquarius.lowbit.backends.native.layer import NativeLayer
from discreta.aquarius.lowbit.backends.native.stand_ins import StandIn
from discreta.aquarius.lowbit.backends.swaps import unswapped
from discreta.aquarius.networks.dit import DiTBlock

Rotary = tuple[Tensor, Tensor]  # the cosines and the sines, each [tokens, a head's width]
_BARE_NORM = nn.LayerNorm(1, elementwise_affine=False)  # the kernel takes the width from its input


class FusedDiTBlock(StandIn, DiTBlock):
    stock = DiTBlock
    replaceable = ("text_attention.to_kv",)

    @staticmethod
    def covers(block: Any) -> bool:
        up, activation, down = block.mlp
        layers = [up, down, *block.attention.children(), *block.text_attention.children()]
        return type(activation) is nn.GELU and _is_plain(layers, [])

    def forward(self, x: Tensor, modulation: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        if not self.can_fuse():
            return super().forward(x, modulation, context, mask)
        with unswapped():
            terms = (modulation[:, :, 0] + self.offsets.view(6, 1, -1)).float().contiguous()
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = terms
            pixels = _as_pixels(x)
            width = pixels.shape[1]

            layer: Any = self.attention
            rounded = layer.to_q.round(pixels, _BARE_NORM, modulation=(1 + scale, shift))
            halves = (slice(0, width), slice(width, 2 * width))
            pair = [layer.to_kv.multiply(rounded, rows=rows) for rows in halves]
            pixels = layer.to_out.multiply(_mixed(layer, rounded, pair), residual=pixels, gate=gate)

            layer = self.text_attention
            rounded = layer.to_q.round(pixels, _BARE_NORM)
            pair = layer.to_kv(context).float().chunk(2, -1)
            bias = mask[:, 0, 0].float().log()
            pixels = layer.to_out.multiply(_mixed(layer, rounded, pair, bias), residual=pixels)

            up: Any = self.mlp[0]
            down: Any = self.mlp[2]
            rounded = up.round(pixels, _BARE_NORM, modulation=(1 + mlp_scale, mlp_shift))
            rounded = down.round(F.gelu(up.multiply(rounded)))
            return _as_tokens(down.multiply(rounded, residual=pixels, gate=mlp_gate), x.dtype)


def _mixed(layer: Any, x: Rounded, pair: Sequence[Tensor], bias: Tensor | None = None) -> Rounded:
    """Return the attention of `x` to a `pair` of keys and values, ready for the last layer."""
    operands = [layer.to_q.multiply(x), *pair]
    scale = (x.shape[1] // layer.heads) ** -0.5
    path = layer.to_q.library.path
    return layer.to_out.round(attend_pixels(path, operands, layer.heads, scale, bias=bias))


class FusedSingleBlock(StandIn, flux2.Flux2SingleTransformerBlock):
    stock = flux2.Flux2SingleTransformerBlock

    @staticmethod
    def covers(block: Any) -> bool:
        attn = block.attn
        return _is_plain([attn.to_qkv_mlp_proj, attn.to_out], [attn.norm_q, attn.norm_k])

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        temb_mod: Tensor,
        image_rotary_emb: Rotary | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        attn = self.attn
        is_usual = (
            encoder_hidden_states is None
            and type(attn.processor) is flux2.Flux2ParallelSelfAttnProcessor
            and _is_usual(self, [temb_mod], *args, *kwargs.values())
        )
        if image_rotary_emb is None or not is_usual:
            given = hidden_states, encoder_hidden_states, temb_mod, image_rotary_emb
            return super().forward(*given, *args, **kwargs)
        with unswapped():
            x = _as_pixels(hidden_states)
            shift, scale, gate = _modulations(temb_mod, x)
            layer = attn.to_qkv_mlp_proj
            rounded = layer.round(x, self.norm, modulation=(1 + scale, shift))
            width = attn.inner_dim
            parts = (slice(start, start + width) for start in range(0, 3 * width, width))
            operands = [layer.multiply(rounded, rows=rows) for rows in parts]
            turns = _turns(image_rotary_emb, slice(None), attn.norm_q, attn.norm_k)
            mixed = _attention(layer.library.path, attn, operands, turns)
            hidden = layer.multiply(rounded, gated="swiglu", rows=slice(3 * width, layer.shape[0]))
            x = attn.to_out.multiply(attn.to_out.round((mixed, hidden)), residual=x, gate=gate)
            return _as_tokens(x, hidden_states.dtype)


class FusedDoubleBlock(StandIn, flux2.Flux2TransformerBlock):
    """The text and the picture have layers of their own, and meet in the attention."""

    stock = flux2.Flux2TransformerBlock

    @staticmethod
    def covers(block: Any) -> bool:
        attn = block.attn
        layers = [layer for stream in _streams(block) for layer in stream.layers()]
        return _is_plain(layers, [attn.norm_q, attn.norm_k, attn.norm_added_q, attn.norm_added_k])

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb_mod_img: Tensor,
        temb_mod_txt: Tensor,
        image_rotary_emb: Rotary | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        attn = self.attn
        is_usual = type(attn.processor) is flux2.Flux2AttnProcessor and _is_usual(
            self, [temb_mod_img, temb_mod_txt], *args, *kwargs.values()
        )
        if image_rotary_emb is None or not is_usual or not encoder_hidden_states.numel():
            given = hidden_states, encoder_hidden_states, temb_mod_img, temb_mod_txt
            return super().forward(*given, image_rotary_emb, *args, **kwargs)
        with unswapped():
            text, picture = _streams(self)
            pairs = zip(
                text.begin(encoder_hidden_states, temb_mod_txt),
                picture.begin(hidden_states, temb_mod_img),
                strict=True,
            )
            operands = [torch.cat(pair, 3) for pair in pairs]
            words = encoder_hidden_states.shape[1]
            turns = [
                _turns(image_rotary_emb, slice(words), attn.norm_added_q, attn.norm_added_k),
                _turns(image_rotary_emb, slice(words, None), attn.norm_q, attn.norm_k),
            ]
            mixed = _attention(attn.to_q.library.path, attn, operands, torch.cat(turns, 3))
            ends = text.end(mixed[..., :words]), picture.end(mixed[..., words:])
            return tuple(_as_tokens(x, hidden_states.dtype) for x in ends)


class _Stream:
    """One of a double block's two halves, for one call."""

    def __init__(self, norms: list[Any], projections: list[Any], out: Any, mlp: Any) -> None:
        self._norms = norms
        self._projections = projections
        self._out = out
        self._up = mlp.linear_in
        self._down = mlp.linear_out

    def layers(self) -> list[nn.Module]:
        return [*self._projections, self._out, self._up, self._down]

    def begin(self, tokens: Tensor, modulation: Tensor) -> list[Tensor]:
        """Return the queries, the keys and the values."""
        self._x = _as_pixels(tokens)
        shift, scale, *self._later = _modulations(modulation, self._x)
        rounded = self._projections[0].round(self._x, self._norms[0], modulation=(1 + scale, shift))
        return [layer.multiply(rounded) for layer in self._projections]

    def end(self, mixed: Tensor) -> Tensor:
        gate, shift, scale, mlp_gate = self._later
        x = self._out.multiply(self._out.round(mixed), residual=self._x, gate=gate)
        rounded = self._up.round(x, self._norms[1], modulation=(1 + scale, shift))
        hidden = self._up.multiply(rounded, gated="swiglu")
        return self._down.multiply(self._down.round(hidden), residual=x, gate=mlp_gate)


def _streams(block: Any) -> tuple[_Stream, _Stream]:
    attn = block.attn
    text = _Stream(
        [block.norm1_context, block.norm2_context],
        [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj],
        attn.to_add_out,
        block.ff_context,
    )
    projections = [attn.to_q, attn.to_k, attn.to_v]
    return text, _Stream([block.norm1, block.norm2], projections, attn.to_out[0], block.ff)


def _is_plain(layers: list[nn.Module], norms: list[Any]) -> bool:
    return all(isinstance(layer, NativeLayer) for layer in layers) and all(
        type(norm) is nn.RMSNorm and norm.weight is not None and norm.eps == norms[0].eps
        for norm in norms
    )


def _is_usual(block: StandIn, modulations: list[Tensor], *options: Any) -> bool:
    """With a cache of reference images, each token has a modulation of its own."""
    return all(m.ndim == 2 for m in modulations) and not any(options) and block.can_fuse()


def _as_pixels(tokens: Tensor) -> Tensor:
    x = tokens.mT
    if not x.is_contiguous():  # torch has a fast transposition for two axes alone
        x = torch.stack([image.contiguous() for image in x])
    return x.float()[:, :, None]


def _as_tokens(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float16:  # as diffusers does
        x = x.clamp_(-65504, 65504)
    return x[:, :, 0].to(dtype).mT


def _modulations(joined: Tensor, x: Tensor) -> list[Tensor]:
    """Return each shift, scale and gate as [B, C]."""
    return [part.contiguous() for part in joined.float().expand(len(x), -1).split(x.shape[1], 1)]


def _turns(rotary: Rotary, tokens: slice, *norms: nn.RMSNorm) -> Tensor:
    cos, sin = (table[tokens].float() for table in rotary)
    return rotary_turns(cos, sin, torch.stack([norm.weight for norm in norms]).float())


def _attention(path: str, attn: Any, operands: list[Tensor], turns: Tensor) -> Tensor:
    scale = attn.head_dim**-0.5
    return attend_pixels(path, operands, attn.heads, scale, turns=turns, epsilon=attn.norm_q.eps)
