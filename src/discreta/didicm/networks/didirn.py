"""DiDiRN, the paper's ResNet with conditioning in every block, and the same ResNet without."""

import math
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.didicm.networks.conditioning import EMBEDDING_WIDTH, Embedding, ScoreNetwork
from discreta.errors import DiscretaError

# Blocks in each stage. Depth 8 is ours, for CPUs and small images.
STAGES = {
    8: (1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def stride_by_slicing(network: nn.Module) -> None:
    """Make narrow 1 x 1 convolutions, as in FastViT's stem, skip pixels before they are called.

    With a stride, channels last and under 8 inputs, torch 2.14's backward pass on a CPU writes
    past its buffer, and the process crashes.
    """
    for layer in network.modules():
        if not isinstance(layer, nn.Conv2d) or layer.in_channels >= 8:
            continue
        if layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.padding == (0, 0):
            layer.register_forward_pre_hook(partial(_sliced, layer.stride))
            layer.stride = (1, 1)


def _sliced(stride: tuple[int, ...], _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def _conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _GroupNorm(nn.GroupNorm):
    """Stays in 16 bits under CUDA's autocast, whose fp32 would double the saved activations.

    The kernel sums in fp32 either way.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return super().forward(x)
        with torch.autocast("cuda", enabled=False):
            weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
            return F.group_norm(x, self.num_groups, weight, bias, self.eps)


class Block(nn.Module):
    """A residual block. Conditioned, its branch ends in + Linear(e), GroupNorm and SiLU."""

    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, conditioned: bool
    ) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        channels = (inputs, width, width, self.outputs) if bottleneck else (inputs, width, width)
        shapes = ((1, 1), (3, stride), (1, 1)) if bottleneck else ((3, stride), (3, 1))
        self.convs = nn.ModuleList(
            _conv_bn(*pair, *shape) for pair, shape in zip(pairwise(channels), shapes, strict=True)
        )
        reshapes = stride != 1 or inputs != self.outputs
        self.skip = _conv_bn(inputs, self.outputs, 1, stride) if reshapes else nn.Identity()
        if conditioned:
            self.shift = nn.Linear(EMBEDDING_WIDTH, self.outputs)
            self.norm = _GroupNorm(math.gcd(32, self.outputs), self.outputs)

    def forward(self, x: Tensor, embedding: Tensor | None = None) -> Tensor:
        h = x
        for index, conv in enumerate(self.convs):
            h = conv(F.relu(h, inplace=True) if index else h)
        if embedding is not None:
            h = F.silu(self.norm(h + self.shift(embedding)[:, :, None, None]))
        return F.relu(h + self.skip(x), inplace=True)


def _stem_and_blocks(depth: int, width: int, conditioned: bool) -> tuple[nn.Module, list[Block]]:
    if depth not in STAGES:
        raise DiscretaError(f"no DiDiRN has depth {depth}; choose one of {list(STAGES)}")
    # Stride 1, where ResNet's stem has 2: twice the resolution, and four times the cost.
    stem = nn.Sequential(*_conv_bn(3, width, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    blocks: list[Block] = []
    for stage, count in enumerate(STAGES[depth]):
        for index in range(count):
            inputs = blocks[-1].outputs if blocks else width
            stride = 2 if stage and not index else 1
            blocks.append(Block(inputs, width * 2**stage, stride, depth >= 50, conditioned))
    return stem, blocks


class DiDiRN(ScoreNetwork):
    def __init__(self, depth: int, num_classes: int, width: int) -> None:
        super().__init__()
        self.stem, blocks = _stem_and_blocks(depth, width, conditioned=True)
        self.blocks = nn.ModuleList(blocks)
        self.fc = nn.Linear(blocks[-1].outputs, num_classes)
        self.embedding = Embedding(num_classes)

    def encode(self, images: Tensor) -> Tensor:
        return self.stem(images)

    def score(self, features: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
        embedding = self.embedding(label, total_noise)
        for block in self.blocks:
            features = block(features, embedding)
        return self.fc(features.mean((2, 3)))


class Trunk(nn.Module):
    """DiDiRN's stem and blocks without conditioning, from images to pooled features."""

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.stem, blocks = _stem_and_blocks(depth, width, conditioned=False)
        self.blocks = nn.Sequential(*blocks)
        self.num_features = blocks[-1].outputs

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(self.stem(images)).mean((2, 3))


def didirn(depth: int, num_classes: int = 1000, *, width: int = 64) -> DiDiRN:
    """Return the paper's network: `model(images, label, total_noise)` gives log scores [B, K]."""
    network = DiDiRN(depth, num_classes, width)
    stride_by_slicing(network)
    return network
