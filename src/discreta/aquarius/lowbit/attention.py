"""torch's own attention and encoder layer, made to call their layers and not read the weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from discreta.aquarius.lowbit.layers import LowBit, Projection
from discreta.errors import DiscretaError


class OpenAttention(nn.MultiheadAttention):
    """It has `in_proj`, or where the widths differ `q_proj`, `k_proj` and `v_proj`, as layers.

    It never says `_qkv_same_embed_dim`, which keeps an encoder layer off its fast path.
    """

    @classmethod
    def open(cls, attention: nn.MultiheadAttention) -> None:
        for name in ["in_proj"] if attention._qkv_same_embed_dim else [f"{x}_proj" for x in "qkv"]:
            attention.add_module(name, Projection(attention, name).train(attention.training))
        attention.__class__ = cls
        attention._qkv_same_embed_dim = False
        if type(attention.out_proj) is NonDynamicallyQuantizableLinear:
            attention.out_proj.__class__ = nn.Linear  # type: ignore[assignment]

    def close(self) -> None:
        self._qkv_same_embed_dim = "in_proj" in self._modules
        for name in [name for name, child in self.named_children() if type(child) is Projection]:
            delattr(self, name)
        if type(self.out_proj) is nn.Linear:
            self.out_proj.__class__ = NonDynamicallyQuantizableLinear
        self.__class__ = nn.MultiheadAttention  # type: ignore[assignment]

    def _reset_parameters(self) -> None:
        self._qkv_same_embed_dim = "in_proj" in self._modules
        super()._reset_parameters()
        self._qkv_same_embed_dim = False

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            raise DiscretaError(
                "low-bit attention takes no nested tensor; call make_lowbit on the whole "
                "TransformerEncoder, or build it with enable_nested_tensor=False"
            )
        if is_causal and attn_mask is None:
            raise DiscretaError("is_causal is only a hint, as in torch; give attn_mask as well")
        is_batched = query.ndim == 3
        batch_axis = 0 if self.batch_first else 1
        projected = self._projected(query, key, value)
        q, k, v = (x.movedim(batch_axis, 0) if is_batched else x[None] for x in projected)
        mask = self._mask(q, k, attn_mask, key_padding_mask)
        k = self._extended(k, self.bias_k)
        v = self._extended(v, self.bias_v)
        if mask is not None:
            mask = F.pad(mask, (0, k.shape[1] - mask.shape[-1]))
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out_proj(mixed.movedim(0, batch_axis) if is_batched else mixed[0]), weights

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        inputs = query, key, value
        joint = self._modules.get("in_proj")
        if joint is None:
            parts = [
                getattr(self, f"{name}_proj")(x) for name, x in zip("qkv", inputs, strict=True)
            ]
        elif query is key and key is value:
            parts = joint(query).chunk(3, -1)
        elif isinstance(joint, LowBit):
            parts = list(map(F.linear, inputs, joint.low_bit_weight().chunk(3)))
        else:  # a packed layer gives all of its outputs or none
            of_key = joint(key)
            whole = joint(query), of_key, of_key if value is key else joint(value)
            parts = [output.chunk(3, -1)[place] for place, output in enumerate(whole)]
        if self.in_proj_bias is None:
            return parts
        return [
            x + bias.to(x.dtype) for x, bias in zip(parts, self.in_proj_bias.chunk(3), strict=True)
        ]

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Return keys or values [B, S, E] with the tokens of `add_bias_kv` and `add_zero_attn`."""
        if learned is not None:
            x = torch.cat([x, learned.to(x.dtype).expand(x.shape[0], 1, -1)], 1)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(
        self, q: Tensor, k: Tensor, of_pairs: Tensor | None, of_keys: Tensor | None
    ) -> Tensor | None:
        """Return what is added to the scores [B, heads, L, S]."""
        batch, queries = q.shape[:2]
        keys = k.shape[1]
        total = None
        if of_pairs is not None:
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            total = _additive("attn_mask", of_pairs, shapes, q.dtype)
            total = total.unflatten(0, (batch, -1)) if total.ndim == 3 else total
        if of_keys is not None:
            padding = _additive(
                "key_padding_mask", torch.atleast_2d(of_keys), ((batch, keys),), q.dtype
            )
            total = padding[:, None, None] if total is None else total + padding[:, None, None]
        return total


def _additive(
    name: str, mask: Tensor, shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype
) -> Tensor:
    if mask.shape not in shapes or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise DiscretaError(
            f"{name} must be boolean or float, of shape {' or '.join(map(str, shapes))}, and is "
            f"{mask.dtype} {tuple(mask.shape)}"
        )
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    return mask.to(dtype)
