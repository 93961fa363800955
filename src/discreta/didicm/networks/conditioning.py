"""Score networks, and ways to condition any backbone on the noisy label and the noise."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.didicm.diffusion.forward import forward_marginal

EMBEDDING_WIDTH = 128
_FREQUENCIES = 128


class ScoreNetwork(nn.Module):
    """A network in two parts, so that what depends on the image alone is computed once."""

    def encode(self, images: Tensor) -> Tensor:
        return images

    def score(self, features: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
        """Return log scores [M, K] from M rows of features, labels and noises."""
        raise NotImplementedError

    def forward(self, images: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
        """Return [B, K] for labels and noises [B], or [B, D, K] for D draws an image, [B, D]."""
        features = self.encode(images)
        if label.ndim > 1 and label.shape[1] > 1:
            features = features.repeat_interleave(label.shape[1], 0)
        scores = self.score(features, label.flatten(), total_noise.flatten())
        return scores.unflatten(0, label.shape)


class Embedding(nn.Module):
    """The paper's embedding: an MLP on sinusoids of the total noise, plus one of the label."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.noise = nn.Sequential(
            nn.Linear(2 * _FREQUENCIES, EMBEDDING_WIDTH),
            nn.SiLU(),
            nn.Linear(EMBEDDING_WIDTH, EMBEDDING_WIDTH),
        )
        self.label = nn.Embedding(num_classes, EMBEDDING_WIDTH)

    def forward(self, label: Tensor, total_noise: Tensor) -> Tensor:
        """Return SiLU(e), the form in which every layer takes the embedding e."""
        index = torch.arange(_FREQUENCIES, device=label.device)
        angles = total_noise.float()[:, None] * torch.exp(-math.log(1e4) / _FREQUENCIES * index)
        sinusoids = torch.cat([angles.cos(), angles.sin()], 1).to(self.label.weight.dtype)
        return F.silu(self.noise(sinusoids) + self.label(label))


def _zero_linear(outputs: int) -> nn.Linear:
    """Return a projection of the embedding that changes nothing until it is trained."""
    layer = nn.Linear(EMBEDDING_WIDTH, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class PooledHead(ScoreNetwork):
    """A head on the pooled features of a trunk that runs once."""

    def __init__(self, trunk: nn.Module, width: int, num_classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.fc = nn.Linear(width, num_classes)

    def encode(self, images: Tensor) -> Tensor:
        return self.trunk(images)


class BayesHead(PooledHead):
    """A linear layer gives the clean label's distribution, and the scores follow from that."""

    def logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.fc(features.float())

    def forward(self, images: Tensor, *noise: Tensor) -> Tensor:
        """Return the scores or, given no label and noise, the clean label's logits."""
        return super().forward(images, *noise) if noise else self.logits(self.encode(images))

    def score(self, features: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
        return scores_of(self.logits(features), label, total_noise)


def scores_of(logits: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
    """Return the log scores that are true if the clean label has these `logits`."""
    log_q = forward_marginal(logits.softmax(1), total_noise).log()
    return log_q - log_q.gather(1, label[:, None])


class ConditionedHead(PooledHead):
    """The label and noise scale and shift the pooled features."""

    def __init__(self, trunk: nn.Module, width: int, num_classes: int) -> None:
        super().__init__(trunk, width, num_classes)
        self.embedding = Embedding(num_classes)
        self.modulation = _zero_linear(2 * width)
        self.dropout = nn.Dropout(0)  # training sets the rate

    def score(self, features: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
        # In fp32: the exact step subtracts nearly equal numbers, and the head costs little.
        with torch.autocast(features.device.type, enabled=False):
            scale, shift = self.modulation(self.embedding(label, total_noise)).chunk(2, 1)
            logits = self.fc(self.dropout(features) * (1 + scale) + shift)
            # A score is a ratio to the noisy label's probability, so its log is a difference.
            return logits - logits.gather(1, label[:, None])


class ConditionedStages(ScoreNetwork):
    """The label and noise shift the channels after every stage of a timm trunk."""

    def __init__(self, trunk: Any, width: int, num_classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.fc = nn.Linear(width, num_classes)
        self.embedding = Embedding(num_classes)
        self.stages = [stage["module"] for stage in trunk.feature_info]
        self.shifts = nn.ModuleList(_zero_linear(stage["num_chs"]) for stage in trunk.feature_info)
        self.channels_first = getattr(trunk, "output_fmt", "NCHW") == "NCHW"

    def score(self, features: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
        embedding = self.embedding(label, total_noise)
        with ExitStack() as hooks:
            for name, shift in zip(self.stages, self.shifts, strict=True):
                hook = partial(self._add, shift(embedding))
                hooks.enter_context(self.trunk.get_submodule(name).register_forward_hook(hook))
            return self.fc(self.trunk(features))

    def channel_axis(self, output: Tensor) -> int:
        return 1 if output.ndim == 4 and self.channels_first else -1

    def _add(self, shift: Tensor, _stage: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        shape = [len(shift)] + [1] * (output.ndim - 1)
        shape[self.channel_axis(output)] = -1
        return output + shift.view(shape)


class WholeNetwork(ScoreNetwork):
    """A user's own network, called as `network(images, label, total_noise)`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def score(self, features: Tensor, label: Tensor, total_noise: Tensor) -> Tensor:
        return self.network(features, label, total_noise)
