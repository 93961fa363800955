"""The diffusion process: the cosine schedule, the training loss and the DDIM sampler."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from discreta.errors import DiscretaError

TRAIN_STEPS = 1000


@cache
def alpha_bars(device: torch.device | None = None) -> Tensor:
    """Return the share of signal power at each timestep (Nichol and Dhariwal, 2021)."""
    t = torch.arange(TRAIN_STEPS + 1, dtype=torch.float64) / TRAIN_STEPS
    level = torch.cos((t + 0.008) / 1.008 * math.pi / 2) ** 2
    betas = (1 - level[1:] / level[:-1]).clamp_max(0.999)
    return torch.cumprod(1 - betas, 0).float().to(device)


def diffusion_loss(
    network: Callable[[Tensor, Tensor], Tensor],
    clean: Tensor,
    noise: Tensor,
    timesteps: Tensor,
    prediction: str = "x0",
    min_snr: float | None = None,
) -> Tensor:
    """Return the mean squared error [B] of the network's x0 or v.

    With `min_snr`, the error in x0 has the weight min(SNR, `min_snr`) (Hang et al., 2023).
    """
    alpha_bar = alpha_bars(clean.device)[timesteps]
    signal, spread = (share.sqrt().view(-1, 1, 1, 1) for share in (alpha_bar, 1 - alpha_bar))
    target = clean if prediction == "x0" else signal * noise - spread * clean
    output = network(signal * clean + spread * noise, timesteps)
    error = (output.float() - target).square().mean((1, 2, 3))
    if min_snr is None:
        return error
    snr = alpha_bar / (1 - alpha_bar)
    return error * snr.clamp_max(min_snr) / (1 if prediction == "x0" else snr + 1)


def ddim_timesteps(steps: int) -> list[int]:
    """Return round(linspace(0, 999, steps)), reversed. A single step starts from pure noise."""
    if not 1 <= steps <= TRAIN_STEPS:
        raise DiscretaError(f"the number of steps must be from 1 to {TRAIN_STEPS}, and is {steps}")
    return [int(t) for t in torch.linspace(TRAIN_STEPS - 1, 0, steps, dtype=torch.float64).round()]


def ddim_step(x: Tensor, output: Tensor, t: int, following: int | None, prediction: str) -> Tensor:
    """Return `x` moved from timestep `t` to the following one, or after the last to the image.

    This is DDIM with η = 0 and no clamping. diffusers' scheduler steps by a fixed stride,
    which on these timesteps lands on the wrong one.
    """
    alpha_bar = float(alpha_bars()[t])
    signal, spread = math.sqrt(alpha_bar), math.sqrt(1 - alpha_bar)
    clean = output if prediction == "x0" else signal * x - spread * output
    if following is None:
        return clean
    target = float(alpha_bars()[following])
    noise = (x - signal * clean) / spread
    return math.sqrt(target) * clean + math.sqrt(1 - target) * noise
