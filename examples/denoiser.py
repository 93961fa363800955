"""A ternary transformer to which time, words and patches are all tokens (Bao et al., 2023)."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta import aquarius


class Transformer(nn.Module):
    def __init__(self, width: int = 64, text_width: int = 64, patches: int = 16) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, 4, stride=4)
        self.positions = nn.Parameter(torch.randn(patches, width) / 2)
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.words = nn.Linear(text_width, width)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(3))
        self.layers = nn.ModuleList(layers)
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * 4 * 4))

    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        patches = self.embed(x).flatten(2).mT + self.positions
        time = self.time(timesteps.to(x.dtype)[:, None, None] / 250 - 2)
        tokens = torch.cat([patches, time, self.words(context)], 1)
        padding = F.pad(~mask, (patches.shape[1] + 1, 0))
        for layer in self.layers:
            tokens = layer(tokens, src_key_padding_mask=padding)
        return F.fold(self.out(tokens[:, : len(self.positions)]).mT, x.shape[2:], 4, stride=4)


torch.manual_seed(0)
network = aquarius.make_lowbit(Transformer(), skip=["embed", "time", "out"])
run = aquarius.train(network=network, overrides=sys.argv[1:])
pipeline = aquarius.AquariusPipeline.from_pretrained(run, network=Transformer())
pipeline("a red seven").images[0].save(run / "seven.png")
