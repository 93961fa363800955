"""Samplers: from a score function to the posterior over classes.

A score function maps `rows`, `label` and `total_noise`, each [M], to log scores [M, K].
`rows` says which image each query is about.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from discreta.didicm.diffusion.forward import Process, Step, draw_labels
from discreta.didicm.diffusion.schedule import LogLinearSchedule, Schedule
from discreta.didicm.diffusion.uniform import UNIFORM
from discreta.errors import DiscretaError

ScoreFn = Callable[[Tensor, Tensor, Tensor], Tensor]
Device = torch.device | str | None

_LOG_LINEAR = LogLinearSchedule()
EULER_END = 1e-5  # the authors' last time
_FLOOR = 1e-6
_MIN_Q = 1e-30  # the steps divide by q, which can underflow


@dataclass(frozen=True)
class Posterior:
    probs: Tensor
    """[B, K]"""
    nfe: float
    """Queries of the score function for each image."""
    times: list[float]
    trajectory: Tensor | None
    """[len(times), B, K], if it was asked for."""


@torch.no_grad()
def sample_cp(
    score_fn: ScoreFn,
    batch_size: int,
    num_classes: int,
    steps: int = 8,
    solver: str = "exact",
    *,
    schedule: Schedule = _LOG_LINEAR,
    process: Process = UNIFORM,
    label_choice: str = "argmin",
    queries: int = 1,
    start: float = 1.0,
    spacing: float = 1.0,
    floor: float = _FLOOR,
    generator: torch.Generator | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
    trajectory: bool = False,
) -> Posterior:
    """Diffuse the class probabilities (DiDiCM-CP, eq. 6 to 8).

    Each step queries the labels that `label_choice` picks from p: "argmin", "argmax" or
    "sample". The paper makes one query; with more, their normalised scores are averaged.
    """
    plan, times = plan_steps(process, solver, steps, schedule, start, spacing, floor)
    p = torch.full((batch_size, num_classes), 1 / num_classes, device=device, dtype=dtype)
    rows = torch.arange(batch_size, device=device)
    queries = min(queries, num_classes)
    path = [p]
    for step in plan:
        first, *others = _choose_labels(p, label_choice, queries, generator).unbind(1)
        q = _query(score_fn, rows, first, step, p.dtype)
        if others:
            q = sum((_query(score_fn, rows, label, step, p.dtype) for label in others), q) / queries
        p = _as_distribution(step(p, q))
        path = [*path, p] if trajectory else []
    return Posterior(p, steps * queries, times, torch.stack(path) if trajectory else None)


@torch.no_grad()
def sample_cl(
    score_fn: ScoreFn,
    batch_size: int,
    num_classes: int,
    steps: int = 2,
    particles: int = 16,
    solver: str = "exact",
    generator: torch.Generator | None = None,
    *,
    schedule: Schedule = _LOG_LINEAR,
    process: Process = UNIFORM,
    start: float = 1.0,
    spacing: float = 1.0,
    floor: float = _FLOOR,
    device: Device = None,
    dtype: torch.dtype | None = None,
    trajectory: bool = False,
) -> Posterior:
    """Diffuse class labels, and return their histogram (DiDiCM-CL, eq. 9 to 11).

    Particles of an image that stand on one label share a query. The queries go `batch_size`
    at a time, so the memory is O(K + particles) for each image.
    """
    if particles < 1:
        raise DiscretaError("particles must be positive")
    plan, times = plan_steps(process, solver, steps, schedule, start, spacing, floor)
    zeros = torch.zeros(batch_size, num_classes, device=device, dtype=dtype)
    labels = draw_labels(zeros + 1, _uniform(zeros, particles, generator))
    offsets = torch.arange(batch_size, device=device)[:, None] * num_classes
    columns = torch.arange(particles, device=device)

    def histogram() -> Tensor:
        return zeros.scatter_add(1, labels, zeros.new_ones(labels.shape)) / particles

    path = [histogram()] if trajectory else []
    asked = 0
    for step in plan:
        pairs, pair_of = torch.unique(offsets + labels, return_inverse=True)
        asked += len(pairs)
        for first in range(0, len(pairs), batch_size):
            chunk = pairs[first : first + batch_size]
            rows, label = chunk // num_classes, chunk % num_classes
            here = zeros[: len(chunk)].scatter(1, label[:, None], 1.0)
            moves = _as_distribution(step(here, _query(score_fn, rows, label, step, here.dtype)))
            drawn = draw_labels(moves, _uniform(moves, particles, generator))
            place = (pair_of - first).clamp(0, len(chunk) - 1)
            labels = torch.where(place == pair_of - first, drawn[place, columns], labels)
        path = [*path, histogram()] if trajectory else []
    nfe = asked / max(1, batch_size)
    return Posterior(histogram(), nfe, times, torch.stack(path) if trajectory else None)


@torch.no_grad()
def sample_full(
    score_fn: ScoreFn,
    batch_size: int,
    num_classes: int,
    steps: int = 8,
    solver: str = "exact",
    *,
    schedule: Schedule = _LOG_LINEAR,
    process: Process = UNIFORM,
    start: float = 1.0,
    spacing: float = 1.0,
    floor: float = _FLOOR,
    device: Device = None,
    dtype: torch.dtype | None = None,
    trajectory: bool = False,
) -> Posterior:
    """Diffuse the class probabilities with the whole score matrix (eq. 6): K queries a step."""
    plan, times = plan_steps(process, solver, steps, schedule, start, spacing, floor)
    p = torch.full((batch_size, num_classes), 1 / num_classes, device=device, dtype=dtype)
    rows = torch.arange(batch_size, device=device)
    path = [p]
    for step in plan:
        moved = torch.zeros_like(p)
        for column in range(num_classes):
            label = torch.full_like(rows, column)
            mass = torch.zeros_like(p).scatter(1, label[:, None], p[:, column, None])
            moved += step(mass, _query(score_fn, rows, label, step, p.dtype))
        p = _as_distribution(moved)
        path = [*path, p] if trajectory else []
    return Posterior(p, steps * num_classes, times, torch.stack(path) if trajectory else None)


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


def _query(
    score_fn: ScoreFn, rows: Tensor, label: Tensor, step: Step, dtype: torch.dtype
) -> Tensor:
    """Return the scores at `label`, normalised to estimate q(c_t | y) (eq. 7)."""
    total_noise = torch.full(rows.shape, step.total_noise, device=rows.device, dtype=dtype)
    log_score = score_fn(rows, label, total_noise)
    log_score = log_score.to(torch.promote_types(log_score.dtype, dtype))
    return log_score.scatter(1, label[:, None], 0.0).softmax(1).clamp_min_(_MIN_Q)


def _choose_labels(p: Tensor, choice: str, count: int, generator: torch.Generator | None) -> Tensor:
    if choice == "sample":
        return draw_labels(p, _uniform(p, count, generator))
    if choice not in ("argmin", "argmax") or count < 1:
        raise DiscretaError("label_choice must be argmin, argmax or sample, and queries positive")
    if count > 1:
        return p.argsort(dim=1, descending=choice == "argmax", stable=True)[:, :count]
    return (p.min if choice == "argmin" else p.max)(1, keepdim=True).indices


def _uniform(like: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Return draws [len(like), count], made where the generator lives."""
    device = like.device if generator is None else generator.device
    return torch.rand(len(like), count, generator=generator, device=device).to(like)


def _as_distribution(p: Tensor) -> Tensor:
    return p.clamp_(0, 1).div_(p.sum(1, keepdim=True))
