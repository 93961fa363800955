"""A forward process with any rate matrix, and one between ordered classes.

docs/didicm-method.md derives the steps. Nothing is diagonalised: eigenvectors give a small
probability with no correct digit, and the loss takes its logarithm.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from discreta.errors import DiscretaError, first_line

MOST_CLASSES = 1000
_TERMS = 18  # of the exponential's series up to 1, which is then exact in float64
_MOST_SQUARINGS = 32
_LEAST_PROBABILITY = 1e-20  # the loss takes ratios of two in fp32


@dataclass
class EulerStep:
    """The paper's step (eq. 4). It can overshoot, so its result is to be clamped."""

    total_noise: float
    size: float
    rates: Tensor
    is_first: bool

    def __call__(self, p: Tensor, q: Tensor) -> Tensor:
        if self.is_first:
            p = q * p.sum(-1, keepdim=True)
        rates = self.rates.to(q)
        ratio = p / q
        return p + self.size * (q * (ratio @ rates) - ratio * (q @ rates.T))


@dataclass
class ExactStep:
    """Bayes' rule from time t back to s. With true scores it is exact at any step size."""

    total_noise: float
    undo: Tensor
    """From `total_noise`, at which the network is asked, back to s."""
    least: Tensor
    """The least that q_s can be, [K]."""
    transition: Tensor
    """From s to t."""
    is_first: bool

    def __call__(self, p: Tensor, q: Tensor) -> Tensor:
        q_s = torch.maximum(q @ self.undo.to(q).T, self.least.to(q))
        if self.is_first:
            return q_s * (p.sum(-1, keepdim=True) / q_s.sum(-1, keepdim=True))
        transition = self.transition.to(q)
        return q_s * ((p / (q_s @ transition.T)) @ transition)


class RateMatrix:
    """The process dq/dt = rate(t)·Q·q, for a matrix Q [K, K] whose columns sum to 0.

    Q[i, j] is the rate from class j to class i. The process need not end near the uniform
    distribution, so a sampler's first step starts from the network's own q in place of that.
    """

    def __init__(self, rates: Tensor | ArrayLike) -> None:
        self.rates = _checked(rates)
        self.fastest = float(-self.rates.diagonal().min())
        """The highest rate at which a label leaves its class."""
        self._matrices = {(self.rates.device, self.rates.dtype): self._jump_and_powers()}
        self._last_plan: dict[tuple[float, ...], list[ExactStep]] = {}

    @classmethod
    def ordinal(cls, num_classes: int) -> Self:
        """Return the process that moves a label by d places at a rate in proportion to 1/d².

        Its slowest mode decays at the rate 1, as in the uniform process, so the schedules suit it.
        """
        _check_size(num_classes)
        places = torch.arange(num_classes, dtype=torch.float64)
        rates = _with_diagonal((places[:, None] - places) ** -2)
        return cls(rates / -torch.linalg.eigvalsh(rates)[-2])

    def marginal(self, p0: Tensor, total_noise: Tensor) -> Tensor:
        """Count the noise in units of 1/fastest: whole units by their bits, the rest by a series.

        No term is negative, so the smallest probabilities are as precise as the largest.
        """
        q = p0.to(torch.promote_types(p0.dtype, total_noise.dtype))
        jump, *powers = self._matrices_like(q)
        units = (self.fastest * total_noise.to(q).unsqueeze(-1)).clamp_max(2 ** len(powers) - 1)
        whole = units.floor()
        rest = units - whole
        with torch.autocast(q.device.type, enabled=False):
            q = term = q * torch.exp(-rest)
            for count in range(1, _TERMS):
                term = term @ jump.T * (rest / count)
                q = q + term
            for bit, power in enumerate(powers):
                q = torch.where(whole // 2**bit % 2 == 1, q @ power.T, q)
        return q.clamp_min(_LEAST_PROBABILITY)

    def inflow(self, values: Tensor, label: Tensor) -> Tensor:
        jump = self._matrices_like(values)[0]  # off the diagonal, this is Q / fastest
        return self.fastest * (jump[label] * values).sum(-1)

    def euler_steps(self, total_noise: Tensor, sizes: Tensor) -> list[EulerStep]:
        grid = enumerate(zip(total_noise.tolist(), sizes.tolist(), strict=True))
        return [EulerStep(noise, size, self.rates, place == 0) for place, (noise, size) in grid]

    def exact_steps(self, total_noise: Tensor, floor: float) -> list[ExactStep]:
        noises = total_noise.tolist()
        if (key := (*noises, floor)) not in self._last_plan:  # every batch asks for the same
            grid = enumerate(pairwise(noises))
            self._last_plan = {key: [self._exact_step(*ends, floor, i == 0) for i, ends in grid]}
        return self._last_plan[key]

    def _exact_step(self, now: float, then: float, floor: float, is_first: bool) -> ExactStep:
        # Undoing noise magnifies the network's error, by up to exp(2·fastest·noise).
        undone = min(now - then, 1 / self.fastest)
        least = torch.matrix_exp(then * self.rates).amin(1).clamp_min(floor / len(self.rates))
        undo = torch.matrix_exp(-undone * self.rates)
        transition = torch.matrix_exp((now - then) * self.rates).clamp_min(0)
        return ExactStep(then + undone, undo, least, transition, is_first)

    def _jump_and_powers(self) -> Tensor:
        """Return I + Q/fastest, and the transitions over 1, 2, 4, … units until they settle."""
        jump = torch.eye(len(self.rates), dtype=torch.float64) + self.rates / self.fastest
        series = term = torch.eye(len(jump), dtype=torch.float64) / math.e
        for count in range(1, _TERMS):
            term = term @ jump / count
            series = series + term
        powers = [series]
        while (powers[-1] - powers[-1][:, :1]).abs().max() > 1e-13:
            if len(powers) == _MOST_SQUARINGS:
                raise DiscretaError(
                    "the rate matrix joins some classes over a billion times more slowly than "
                    "others, which cannot be computed; raise its smallest rates"
                )
            square = powers[-1] @ powers[-1]
            powers.append(square / square.sum(0))  # squaring would double a rounding error
        return torch.stack([jump, *powers])

    def _matrices_like(self, values: Tensor) -> Tensor:
        if values.shape[-1] != len(self.rates):
            raise DiscretaError(
                f"the rate matrix is for {len(self.rates)} classes, and not for {values.shape[-1]}"
            )
        if (key := (values.device, values.dtype)) not in self._matrices:
            self._matrices[key] = self._matrices[self.rates.device, self.rates.dtype].to(values)
        return self._matrices[key]


def _with_diagonal(rates: Tensor) -> Tensor:
    """Return the matrix with the diagonal that makes its columns sum to 0."""
    moves = rates.clone(memory_format=torch.contiguous_format).fill_diagonal_(0)
    return moves - moves.sum(0).diag()


def _check_size(count: int) -> None:
    if not 2 <= count <= MOST_CLASSES:
        raise DiscretaError(
            f"a rate matrix can have 2 to {MOST_CLASSES:,} classes, and this has {count:,}; "
            "the uniform process takes more"
        )


def _checked(given: Tensor | ArrayLike) -> Tensor:
    try:
        if torch.as_tensor(given).is_complex():
            raise TypeError("it is complex")
        rates = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach().to_dense()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DiscretaError(
            f"the rate matrix must hold real numbers: {first_line(error)}"
        ) from None
    if rates.ndim != 2 or len(rates) != rates.shape[1]:
        raise DiscretaError(f"the rate matrix must be square, and is {list(rates.shape)}")
    _check_size(len(rates))
    if not rates.isfinite().all():
        raise DiscretaError("the rate matrix holds inf or nan")
    if len(negative := (rates.clone().fill_diagonal_(0) < 0).nonzero()):
        raise DiscretaError(
            f"the rate matrix is negative at {negative[0].tolist()}; only its diagonal may be"
        )
    if not _sums_to_zero(rates):
        advice = "subtract each column's sum from its diagonal entry"
        raise DiscretaError(
            "the rate matrix's columns must sum to 0, since Q[i, j] is the rate from class j to "
            f"class i; {'its rows do, so transpose it' if _sums_to_zero(rates.T) else advice}"
        )
    reaches = (rates > 0) | torch.eye(len(rates), dtype=torch.bool)
    for _ in range(len(rates).bit_length()):
        reaches = reaches.float() @ reaches.float() > 0
    if not reaches.all():
        target, source = (~reaches).nonzero()[0].tolist()
        raise DiscretaError(
            f"with this rate matrix, a label never gets from class {source} to class {target}, so "
            "the scores there would divide by 0; add a small rate between all classes"
        )
    return _with_diagonal(rates)


def _sums_to_zero(rates: Tensor) -> bool:
    return bool((rates.sum(0).abs() <= 1e-5 * rates.abs().sum(0)).all())
