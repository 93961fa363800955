"""Put DiDiCM's head on a ConvMixer (Trockman and Kolter, 2022), which mixes patches by convolution.

With `model.frozen=true`, only the head is fitted, here on the random network's features.
"""

import sys

from torch import Tensor, nn

from discreta import didicm


def block(convolution: nn.Conv2d) -> nn.Module:
    return nn.Sequential(convolution, nn.GELU(), nn.BatchNorm2d(convolution.out_channels))


class ConvMixer(nn.Module):
    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.patches = block(nn.Conv2d(3, width, 2, stride=2))
        self.spatial = nn.ModuleList(
            block(nn.Conv2d(width, width, 5, padding=2, groups=width)) for _ in range(depth)
        )
        self.channels = nn.ModuleList(block(nn.Conv2d(width, width, 1)) for _ in range(depth))

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images)
        for spatial, channels in zip(self.spatial, self.channels, strict=True):
            x = channels(x + spatial(x))
        return x.mean((2, 3))  # features [B, width]


if __name__ == "__main__":
    config = didicm.Config(output_dir="runs/backbone")
    run = didicm.train(config, overrides=sys.argv[1:], backbone=ConvMixer())
    classifier = didicm.Classifier.load(run, backbone=ConvMixer())
    print(f"{classifier}: top-1 {run.metrics['top1']:.1%}")
