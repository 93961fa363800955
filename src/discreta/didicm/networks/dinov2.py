"""DINOv2's vision transformer (Oquab et al., 2023), the backbone of the recipe `photos`.

transformers has it too, but importing that takes longer than all the rest of `predict`. The
weights have the names of the published files, and the tests compare the two.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size")
_USUAL = {
    "model_type": "dinov2",
    "attention_probs_dropout_prob": 0,
    "drop_path_rate": 0,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0,
    "layer_norm_eps": 1e-6,
    "mlp_ratio": 4,
    "num_channels": 3,
    "qkv_bias": True,
    "use_swiglu_ffn": False,
}


def is_dinov2(architecture: Mapping[str, Any]) -> bool:
    """Return whether this `config.json` describes the usual kind, which `Dinov2` builds."""
    has_sizes = all(isinstance(architecture.get(key), int) for key in _SIZES)
    return has_sizes and all(architecture.get(key) == value for key, value in _USUAL.items())


def _named(**members: Any) -> Any:
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attention = _named(
            attention=_named(
                **{name: nn.Linear(width, width) for name in ("query", "key", "value")}
            ),
            output=_named(dense=nn.Linear(width, width)),
        )
        self.mlp = _named(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width))
        self.layer_scale1 = _named(lambda1=nn.Parameter(torch.ones(width)))
        self.layer_scale2 = _named(lambda1=nn.Parameter(torch.ones(width)))

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        query, key, value = (
            layer(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in self.attention.attention.children()
        )
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.layer_scale1.lambda1 * self.attention.output.dense(mixed)
        hidden = F.gelu(self.mlp.fc1(self.norm2(tokens)))
        return tokens + self.layer_scale2.lambda1 * self.mlp.fc2(hidden)


class Dinov2(nn.Module):
    def __init__(self, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        self.architecture = {key: architecture[key] for key in (*_SIZES, *_USUAL)}
        width, depth, heads, side, patch = (architecture[key] for key in _SIZES)
        self.grid = side // patch
        self.num_features = 2 * width
        self.embeddings = _named(
            cls_token=nn.Parameter(torch.zeros(1, 1, width)),
            position_embeddings=nn.Parameter(
                torch.empty(1, 1 + self.grid**2, width).normal_(0, 0.02)
            ),
            patch_embeddings=_named(projection=nn.Conv2d(3, width, patch, patch)),
        )
        self.encoder = _named(layer=nn.Sequential(*(_Block(width, heads) for _ in range(depth))))
        self.layernorm = nn.LayerNorm(width, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        """Return the class token beside the patches' mean, as in DINOv2's own linear probe."""
        patches = self.embeddings.patch_embeddings.projection(images)
        positions = self.embeddings.position_embeddings
        grid = positions[:, 1:].transpose(1, 2).unflatten(2, (self.grid, self.grid))
        patches = patches + F.interpolate(grid, patches.shape[2:], mode="bicubic")
        first = (self.embeddings.cls_token + positions[:, :1]).expand(images.shape[0], -1, -1)
        tokens = torch.cat([first, patches.flatten(2).transpose(1, 2)], 1)
        tokens = self.layernorm(self.encoder.layer(tokens))
        centre = _central_square(tokens[:, 1:].unflatten(1, patches.shape[2:]))
        return torch.cat([tokens[:, 0], centre.flatten(1, 2).mean(1)], 1)


def _central_square(patches: Tensor) -> Tensor:
    """Return the middle of a grid [B, H, W, D]. Attention has brought it what the ends show.

    In the mean, the ends' own tokens would add mostly background.
    """
    height, width = patches.shape[1:3]
    side = torch.sym_min(height, width)  # `min` would fix the shape of an export
    return patches.narrow(1, (height - side) // 2, side).narrow(2, (width - side) // 2, side)
