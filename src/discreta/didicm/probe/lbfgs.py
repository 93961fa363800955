"""L-BFGS (Nocedal, 1980), for the hundreds of small fits that one head takes.

torch's spends longer on its own bookkeeping than on such a loss, and imports the compiler.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_HISTORY, _TRIALS = 8, 20
_DECREASE, _FLATTENING = 1e-4, 0.9  # the constants of Wolfe's conditions


def minimize(loss: Callable[[Tensor], Tensor], start: Tensor, steps: int, change: float) -> Tensor:
    """Descend for `steps`, or until a step promises or gains less than `change`."""

    @torch.enable_grad()
    def evaluate(flat: Tensor) -> tuple[float, Tensor]:
        value = loss((flat := flat.detach().requires_grad_()).view(start.shape))
        return value.item(), torch.autograd.grad(value, flat)[0]

    point, history = start.flatten(), deque[tuple[Tensor, Tensor, float]](maxlen=_HISTORY)
    value, gradient = evaluate(point)
    for _ in range(steps):
        direction = _direction(gradient, history)
        if not (slope := float(gradient @ direction)) < -change:
            break
        low, size, high = 0.0, 1.0, math.inf
        for _ in range(_TRIALS):
            reached, steepness = evaluate(point + size * direction)
            if not reached <= value + _DECREASE * size * slope:
                high = size
            elif (bend := float(steepness @ direction) - slope) < (_FLATTENING - 1) * slope:
                low = size
            else:
                break
            size = min(4 * size, (low + high) / 2)
        else:
            return (point + low * direction).view(start.shape)
        history.append((size * direction, steepness - gradient, size * bend))
        point, gain, value, gradient = point + size * direction, value - reached, reached, steepness
        if gain < change:
            break
    return point.view(start.shape)


def _direction(gradient: Tensor, history: Iterable[tuple[Tensor, Tensor, float]]) -> Tensor:
    """The two loops. An entry is a move, the gradient's change over it, and their product."""
    entries, direction, shares = list(history), -gradient, []
    for move, turn, product in reversed(entries):
        shares.append(float(move @ direction) / product)
        direction.sub_(turn, alpha=shares[-1])
    if entries:
        _, turn, product = entries[-1]
        direction *= product / float(turn @ turn)
    for (move, turn, product), share in zip(entries, reversed(shares), strict=True):
        direction.add_(move, alpha=share - float(turn @ direction) / product)
    return direction
