"""A diffusion transformer (Peebles and Xie, 2023), which reads its text by cross-attention.

Its modulation is not low-bit: each value scales a whole channel of every token, so its errors do
not average out. All blocks share that one layer, as in PixArt (Chen et al., 2024).
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from torch import Tensor, nn

from discreta.aquarius.lowbit.blueprint import Blueprint, Family
from discreta.aquarius.networks.adapter import ConfiguredAdapter, Ends, Keywords, Network
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.networks.head import Head, clamped, guess_channels
from discreta.errors import DiscretaError

MAX_DIMENSION = 65_536
MAX_DEPTH = 256
_SHAPE = {
    "layers_per_block": "depth",
    "heads": "heads",
    "patch": "patch",
    "head_channels": "head_channels",
}
_TIME_FEATURES = 128
_LONGEST_WAVE = (
    256  # positions to the radian; DiT's 10,000 leaves most features flat on small grids
)


class AquariusDiT(ModelMixin, ConfigMixin):
    """A token is a square of `patch` x `patch` positions of the input, which may have any size."""

    _supports_gradient_checkpointing = True

    @register_to_config
    def __init__(
        self,
        channels: int,
        text_width: int,
        width: int,
        depth: int,
        heads: int,
        patch: int = 1,
        head_channels: int = 0,
        bounded: bool = False,
    ) -> None:
        super().__init__()
        self.gradient_checkpointing = False
        self.patch_embedding = nn.Linear(channels * patch**2, width)
        self.time_embedding = TimestepEmbedding(_TIME_FEATURES, width)
        self.text_embedding = nn.Linear(text_width, width)
        self.modulation = nn.Linear(width, 8 * width)  # six for the blocks, and two for the output
        self.blocks = nn.ModuleList(DiTBlock(width, heads, text_width) for _ in range(depth))
        outputs = guess_channels(channels) if head_channels else channels
        self.head = Head(head_channels, width, channels) if head_channels else None
        self.proj_out = nn.Linear(width, outputs * patch**2)
        for parameter in self.modulation.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, x: Tensor, timesteps: Tensor, context: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        patch = self.config.patch
        height, width = x.shape[2:]
        patches = F.pixel_unshuffle(F.pad(x, (0, -width % patch, 0, -height % patch)), patch)
        tokens = self.patch_embedding(patches.permute(0, 2, 3, 1))
        _, rows, columns, features = tokens.shape
        tokens = tokens.flatten(1, 2) + _positions(rows, columns, features, x.device).to(tokens)
        mask = torch.ones_like(context[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        summary = (context * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        condition = self.embed_time(timesteps) + self.text_embedding(summary)
        modulation = self.modulation(F.silu(condition)).unflatten(1, (8, 1, -1)).transpose(0, 1)
        for block in self.blocks:
            inputs = tokens, modulation[:6], context, mask[:, None, None]
            if self.gradient_checkpointing and torch.is_grad_enabled():
                tokens = self._gradient_checkpointing_func(block, *inputs)
            else:
                tokens = block(*inputs)
        patches = self.proj_out(_modulated(tokens, *modulation[6:])).unflatten(1, (rows, columns))
        output = F.pixel_shuffle(patches.permute(0, 3, 1, 2), patch)[..., :height, :width]
        if self.head is not None:
            output = self.head(output, x, condition)
        return clamped(output) if self.config.bounded else output

    def embed_time(self, timesteps: Tensor) -> Tensor:
        features = get_timestep_embedding(timesteps, _TIME_FEATURES)
        return self.time_embedding(features.to(self.dtype))


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int, text_width: int) -> None:
        super().__init__()
        self.offsets = nn.Parameter(torch.zeros(6 * width))
        self.attention = _Attention(width, heads, width)
        self.text_attention = _Attention(width, heads, text_width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, modulation: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation + self.offsets.view(
            6, 1, 1, -1
        )
        seen = _modulated(x, shift, scale)
        x = torch.addcmul(x, gate, self.attention(seen, seen))
        x = x + self.text_attention(F.layer_norm(x, x.shape[-1:]), context, mask)
        return torch.addcmul(x, mlp_gate, self.mlp(_modulated(x, mlp_shift, mlp_scale)))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, source_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width)
        self.to_kv = nn.Linear(source_width, 2 * width)
        self.to_out = nn.Linear(width, width)

    def forward(self, x: Tensor, source: Tensor, mask: Tensor | None = None) -> Tensor:
        parts = self.to_q(x), *self.to_kv(source).chunk(2, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
        return self.to_out(mixed.transpose(1, 2).flatten(2))


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)


def _positions(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Return the sines and cosines [rows x columns, width] of each token's row and column."""
    row, column = (
        get_timestep_embedding(
            torch.arange(count, device=device), width // 2, max_period=_LONGEST_WAVE
        )
        for count in (rows, columns)
    )
    return torch.cat(torch.broadcast_tensors(row[:, None], column[None]), -1).flatten(0, 1)


class DiTAdapter(ConfiguredAdapter):
    """It has one level, as wide as the widest of `model.channels`, so any recipe serves it."""

    defaults: ClassVar[Keywords] = {"model.layers_per_block": 3}

    def predict(self, network: Network, x: Tensor, timesteps: Tensor, text: Conditioning) -> Tensor:
        return network(x, timesteps, *text)

    def blocks(self, network: Network) -> list[nn.Module]:
        return list(network.blocks)

    def blueprint(self, model: Keywords, ends: Ends) -> Blueprint:
        keywords = {keyword: model[key] for key, keyword in _SHAPE.items()} | ends._asdict()
        keywords["width"] = max(model["channels"])
        keywords["bounded"] &= bool(model["head_channels"])
        return Blueprint(DIT, keywords, model["mode"], model["group_size"])

    def shape(self, keywords: Keywords) -> dict[str, Any]:
        shape = {key: keywords[keyword] for key, keyword in _SHAPE.items()}
        return shape | {"family": "dit", "channels": [keywords["width"]]}

    def stated_ends(self, keywords: Keywords) -> Ends:
        return Ends(*(keywords[key] for key in Ends._fields))

    def time_outputs(self, network: Network, timesteps: Tensor) -> dict[str, Tensor]:
        return {"time_embedding": network.embed_time(timesteps)}

    def text_outputs(self, network: Network, context: Tensor) -> dict[str, Tensor]:
        layers = network.named_modules()
        return {name: m(context) for name, m in layers if name.endswith("text_attention.to_kv")}


def _check_sizes(keywords: Keywords) -> None:
    if keywords["depth"] > MAX_DEPTH or max(keywords.values()) > MAX_DIMENSION:
        raise DiscretaError(
            f"the DiT is beyond the limits of {MAX_DEPTH} blocks, "
            f"and {MAX_DIMENSION:,} for any size"
        )


_CONDITION_PATH = frozenset({"time_embedding", "text_embedding", "modulation"})
DIT = Family(
    AquariusDiT,
    _check_sizes,
    _CONDITION_PATH | {"patch_embedding", "proj_out", "head"},
    frozenset({"time_embedding"}),
    header={"class": AquariusDiT.__name__},
)
