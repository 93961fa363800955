"""The forward process, which noises a label towards the uniform distribution."""

import torch
from torch import Tensor

MIN_TIME = 1e-3


def forward_marginal(p0: Tensor, total_noise: Tensor) -> Tensor:
    """Return q(c_t | y), the distribution of the noisy label (eq. 2).

    The exponential of the rate matrix (11ᵀ - K·I)/K blends `p0` [B, K], hard or soft, with
    the uniform distribution. `total_noise` is [B].
    """
    noise = total_noise.unsqueeze(-1)
    return torch.exp(-noise) * p0 - torch.expm1(-noise) / p0.shape[-1]


def stratified_times(uniform: Tensor, min_time: float = MIN_TIME) -> Tensor:
    """Return times [B, D] from draws in [0, 1): for each image, one in each of D equal spans."""
    draws = uniform.shape[-1]
    spread = (torch.arange(draws, device=uniform.device) + uniform) / draws
    return min_time + (1 - min_time) * spread


def draw_labels(probs: Tensor, uniform: Tensor) -> Tensor:
    """Return labels [..., N] drawn from `probs` [..., K] by inverting draws [..., N] in [0, 1)."""
    cumulative = probs.cumsum(-1)
    labels = torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True)
    return labels.clamp_max(probs.shape[-1] - 1)
