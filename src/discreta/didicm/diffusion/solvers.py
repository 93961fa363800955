"""The solvers of the reverse process: the times at which each takes its steps."""

from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from discreta.didicm.diffusion.forward import Process, Step
from discreta.didicm.diffusion.schedule import Schedule
from discreta.errors import DiscretaError

EULER_END = 1e-5  # the authors' last time


@_disable_current_modes()  # an export traces the steps, and takes their plan as constants
def plan_steps(
    process: Process,
    solver: str,
    steps: int,
    schedule: Schedule,
    start: float,
    spacing: float,
    floor: float,
) -> tuple[Sequence[Step], list[float]]:
    """Return the steps from time `start` to the clean label, and the times that they pass.

    Euler keeps the authors' grid. The exact step's times are start·(1 - i/steps)^spacing.
    """
    if steps < 1 or not 0 < start <= 1 or spacing <= 0 or floor <= 0:
        raise DiscretaError("steps, spacing and floor must be positive, and start in (0, 1]")
    if solver == "euler":
        times = torch.linspace(start, EULER_END, steps, dtype=torch.float64)
        length = (start - EULER_END) / steps
        plan = process.euler_steps(schedule.total_noise(times), schedule.rate(times) * length)
        return plan, [start - i * length for i in range(steps + 1)]
    if solver != "exact":
        raise DiscretaError(f"unknown solver '{solver}'; choose exact or euler")
    times = start * torch.linspace(1, 0, steps + 1, dtype=torch.float64) ** spacing
    noise = schedule.total_noise(times)
    noise[-1] = 0  # the geometric schedule alone has some left at t = 0
    return process.exact_steps(noise, floor), times.tolist()
