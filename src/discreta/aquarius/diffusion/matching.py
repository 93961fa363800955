"""How far a student's output is from its teacher's, in terms of the finished picture.

An error in the estimate of x0 moves the next point of a DDIM sampler by a known share. The later
steps keep that move at the frequencies where the picture already stands out of the noise, and wash
it out at the others. For pictures whose power falls as 1/f², both factors have a closed form.

Real pictures are not Gaussian. While the noise still hides what a picture will show, a small move
can tip it towards another one, so the later steps magnify such a move.
"""

import torch
from torch import Tensor

from discreta.aquarius.diffusion.process import Process

_VARIANCE = 0.25
_LARGEST_GAIN = 160
_POWER = 0.75  # with 1, errors of fine detail at high noise cost too little, and grow


def picture_errors(
    process: Process, errors: Tensor, timesteps: Tensor, steps: int, magnification: float
) -> Tensor:
    """Return errors [B, C, H, W] of the network as they last in a picture that takes `steps`."""
    signal_power, noise_power = process.powers_at(
        torch.arange(process.length, device=errors.device)
    )
    noise = (noise_power / signal_power).sqrt()  # relative to the signal
    following = timesteps - process.length // steps
    now = noise[timesteps]
    then = noise[following.clamp_min(0)] * (following >= 0)
    sigma = noise_power[timesteps].sqrt()
    gain = {"x0": torch.ones_like(now), "v": sigma, "epsilon": now}[process.prediction]
    moved = (gain.clamp_max(_LARGEST_GAIN) * (1 - then / now)).view(-1, 1, 1, 1)
    height, width = errors.shape[2:]
    rows, columns = (torch.fft.fftfreq(n, device=errors.device) for n in (height, width))
    power = 1 / (rows[:, None] ** 2 + columns**2 + 0.25 / (height * width))
    power = (power * (_VARIANCE / power.mean()))[:, : width // 2 + 1]
    kept = (power / (power + then.view(-1, 1, 1, 1) ** 2)).sqrt()
    undecided = (then**2 / (1 + then**2)).view(-1, 1, 1, 1)
    gains = (moved * kept) ** _POWER * (1 + magnification * undecided).sqrt()
    return torch.fft.irfft2(torch.fft.rfft2(errors) * gains, (height, width))
