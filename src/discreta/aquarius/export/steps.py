"""A sampler as a table of coefficients, so that another runtime needs none of our solvers.

Each solver's step is linear in the latents, in the clean images estimated so far and in fresh
noise. Running it on unit vectors reads the coefficients off.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from discreta.aquarius.diffusion.guidance import Guidance
from discreta.aquarius.pipeline.stepping import SolverSteps


def step_table(steps: SolverSteps, guidance: Guidance) -> list[dict[str, Any]]:
    """Return a row for each step. docs/onnx.md says how to use one."""
    latents, noise, *estimates = torch.eye(len(steps.timesteps) + 2, dtype=torch.float64)
    linear = replace(steps.process, clip=False)  # clipping is for estimates, not coefficients
    rows = []

    def record(x: Tensor, step: int) -> Tensor:
        timestep = steps.timesteps[step]
        (of_latents, of_noise, *of_estimates) = x.tolist()
        clean = linear.to_clean(latents, noise, steps.levels[step])
        rows.append(
            {
                "timestep": timestep,
                "guidance": guidance.scale if guidance.passes(timestep) == 2 else 1,
                "estimate": clean[:2].tolist(),
                "latents": of_latents,
                "estimates": list(np.trim_zeros(of_estimates[step::-1], "b")),
                "noise": of_noise,
            }
        )
        return latents

    steps.sampler.run(lambda _, step: estimates[step], latents, steps.levels, record, lambda: noise)
    return rows
