"""Rounding a trained model layer by layer, so that each layer makes up for those before it.

Each layer is refitted to give the original's outputs from the rounded model's inputs. Then it is
rounded so as to keep the model's output, and not its own weights, near.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.fitting import diagonal_blocks, rounded, rounded_for
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.lockstep import Arrival, in_lockstep
from discreta.aquarius.lowbit.quantizer import Quantized
from discreta.aquarius.lowbit.sensitivity import Sensitivity, by_position, scan

_MOST_EFFORT = 4
_TRIAL_EFFORT = 0.5
# What a layer with an effort of 1 gets.
_ROWS = 2**15
_STEPS = 50  # with up to 128 examples, and twice that from 512, which show that there is time
_BLOCK = 4096
# The shares of the fit: all positions alike, each by its gradient, and their mixtures.
_EVEN, _POWERS, _MIXTURES = 0.2, 0.4, 0.4
_DAMPING = 0.003
_DAMPING_WHEN_SCARCE = 0.1
_OUTPUT_DAMPING = 0.1
_ELEMENTS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 2048
_STRIP = 256


@dataclass(frozen=True)
class Fitted:
    weight: Tensor | Quantized
    bias: Tensor | None

    def values(self) -> Tensor:
        return self.weight.dequantize() if isinstance(self.weight, Quantized) else self.weight

    @torch.no_grad()
    def apply(self, layer: Layer) -> None:
        layer.weight.copy_(self.values())
        if layer.bias is not None and self.bias is not None:
            layer.bias.copy_(self.bias)


@torch.no_grad()
def round_in_order(
    model: nn.Module,
    calls: Sequence[Call],
    sensitivities: Mapping[str, Sensitivity],
    low_bit: Collection[str],
    mode: str,
    group_size: int,
    earlier: Callable[[str], Fitted | None] = lambda name: None,
) -> Iterator[tuple[str, Fitted]]:
    """Refit the layers that were scanned on `calls`, and round those in `low_bit`, all in place.

    Each is yielded when it is finished, so that it can be kept. A second run that gets some of
    those back from `earlier` ends as the first would have.
    """
    layers: dict[str, Layer] = {name: model.get_submodule(name) for name in sensitivities}  # type: ignore[misc]
    harms = {n: sensitivities[n].harm(layers[n].weight, mode, group_size) for n in low_bit}
    efforts = _efforts(layers, harms)
    streams = {join.stream for found in sensitivities.values() for join in found.joins.values()}
    unused = set(low_bit)
    with closing(in_lockstep(model, layers, calls, streams)) as stops:
        for name, arrivals in stops:
            if not any(arrival.wanted.numel() for arrival in arrivals):
                continue
            kind = (mode, group_size) if name in low_bit else None
            fitted = earlier(name) or _fitted(
                layers[name], arrivals, sensitivities[name], kind, efforts.get(name, _MOST_EFFORT)
            )
            fitted.apply(layers[name])
            unused.discard(name)
            yield name, fitted
    for name in sorted(unused):
        fitted = Fitted(rounded(layers[name].weight, mode, group_size), None)
        fitted.apply(layers[name])
        yield name, fitted


@torch.no_grad()
def trial_harms(
    model: nn.Module,
    calls: Sequence[Call],
    sensitivities: Mapping[str, Sensitivity],
    mode: str,
    group_size: int,
) -> Iterator[tuple[str, float]]:
    """Yield each layer's harm after a quick calibration of it alone. The model is not changed.

    `calls` are the first of those that were scanned. A quarter of them are held out to measure on.
    """
    layers: dict[str, Layer] = {name: model.get_submodule(name) for name in sensitivities}  # type: ignore[misc]
    if not layers:
        return
    with closing(in_lockstep(model, layers, calls, ())) as stops:
        for name, arrivals in stops:
            used = [arrival for arrival in arrivals if arrival.wanted.numel()]
            if len(used) > 1:
                yield name, _trial(layers[name], used, sensitivities[name], (mode, group_size))
            used.clear()


def _trial(
    layer: Layer, arrivals: Sequence[Arrival], found: Sensitivity, kind: tuple[str, int]
) -> float:
    held_out = arrivals[: -(-len(arrivals) // 4)]
    fitted = _fitted(layer, arrivals[len(held_out) :], found, kind, _TRIAL_EFFORT)
    weight, total = fitted.values().flatten(1), 0.0
    for x, y, ones in _rows(layer, held_out, found, _ROWS * _TRIAL_EFFORT):
        errors = x @ weight.T - y + (0 if fitted.bias is None else ones * fitted.bias)
        blocks = errors.view(-1, *found.outputs.shape[:2]).transpose(0, 1)
        total += float((blocks @ found.outputs * blocks).sum())
    return total / _positions(layer, held_out)


def _positions(layer: Layer, arrivals: Sequence[Arrival]) -> float:
    return sum(arrival.wanted.numel() for arrival in arrivals) / len(layer.weight)


def calibrate(
    model: nn.Module,
    calls: Sequence[Call],
    layers: Mapping[str, Layer],
    low_bit: Collection[str],
    mode: str,
    group_size: int,
) -> None:
    """Scan `layers`, refit them and round those in `low_bit`, with the model in evaluation mode."""
    training = [module for module in model.modules() if module.training]
    try:
        *_, found = scan(model.eval(), layers, calls)
        for _ in round_in_order(model, calls, found, low_bit, mode, group_size):
            pass
    finally:
        for module in training:
            module.training = True


def _efforts(layers: Mapping[str, Layer], harms: Mapping[str, float]) -> dict[str, float]:
    """Share out the work. A layer's excess error falls as 1/work, which makes the root the best."""
    costs = {name: layers[name].weight.numel() * layers[name].weight[0].numel() for name in harms}
    roots = {name: (harms[name] / costs[name]) ** 0.5 for name in harms}
    mean = sum(roots[name] * costs[name] for name in harms) / max(1, sum(costs.values()))
    efforts = {name: root / mean if mean else 1 for name, root in roots.items()}
    return {name: min(_MOST_EFFORT, max(1 / _MOST_EFFORT, e)) for name, e in efforts.items()}


def _fitted(
    layer: Layer,
    arrivals: Sequence[Arrival],
    found: Sensitivity,
    kind: tuple[str, int] | None,
    effort: float,
) -> Fitted:
    weight, gram, centres = _refitted(layer, _rows(layer, arrivals, found, _ROWS * effort))
    result: Tensor | Quantized = weight.view(layer.weight.shape)
    if kind:
        outputs = found.outputs.clone()
        power = outputs.diagonal(dim1=1, dim2=2)
        power += _OUTPUT_DAMPING * (power + 0.1 * power.mean()) if power.any() else 1
        inputs = diagonal_blocks(gram, int(_BLOCK * effort**0.5))
        examples = sum(len(arrival.wanted) for arrival in arrivals)
        steps = _STEPS * effort * min(2, max(1, examples / 128) ** 0.5)
        result = rounded_for(weight.view_as(layer.weight), inputs, outputs, *kind, steps)
        weight = result.dequantize().flatten(1)
    return Fitted(result, None if layer.bias is None else centres[1] - weight @ centres[0])


def _refitted(
    layer: Layer, rows: Iterator[tuple[Tensor, Tensor, Tensor]]
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """Return weights W with x Wᵀ near y, xᵀx, and the means of x and y that the bias takes up.

    Where x says little, the layer's own weights lead.
    """
    weight = layer.weight.flatten(1).float()
    size = weight.shape[1]
    products = weight.new_zeros(size + 1, size + 1 + len(weight))
    lengths: list[Tensor] = []
    shift = weight.new_zeros(size)
    for x, y, ones in rows:
        if not lengths:  # float32 would lose a small spread about a large mean
            shift = (ones.T @ x)[0] / ones.square().sum() * (layer.bias is not None)
        errors = torch.addmm(y, x, weight.T, alpha=-1)
        table = torch.cat([ones, x.addmm_(ones, shift[None], alpha=-1), errors], 1)
        for start in range(0, size + 1, _STRIP):  # xᵀx is symmetric, so about half of it will do
            strip = slice(start, min(start + _STRIP, size + 1))
            products[strip, start:].addmm_(table[:, strip].T, table[:, start:])
        lengths.append(torch.linalg.vector_norm(x, dim=1))
    products.triu_()[:, : size + 1] += products[:, : size + 1].triu(1).T
    means = products[0, 1:] / products[0, 0] * (layer.bias is not None)
    gram, cross = products[1:, 1:].addr(products[1:, 0], means, alpha=-1).tensor_split([size], 1)
    shares = F.normalize(torch.cat(lengths).square(), p=1, dim=0)
    damping = _DAMPING + _DAMPING_WHEN_SCARCE * size * shares.square().sum()
    power = gram.diagonal().clamp_min_(0)
    power += damping * (power + power.mean()) / 2 + 1e-8 * products[0, 0]
    correction = torch.cholesky_solve(cross, torch.linalg.cholesky(gram))
    centre = means[:size] + shift
    return (weight + correction.T).contiguous(), gram, (centre, means[size:] + weight @ centre)


def _rows(
    layer: Layer, arrivals: Sequence[Arrival], found: Sensitivity, count: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield weighted vectors that the layer's matrix meets, their outputs, and the bias's input.

    About `count` positions are drawn, each with a chance that follows its weight.
    """
    generator = torch.Generator().manual_seed(0)
    positions = _positions(layer, arrivals)
    powers = [found.powers[a.number] for a in arrivals if a.number in found.powers]
    mean_power = sum(float(each.sum()) for each in powers) / positions
    pending: list[tuple[Tensor, Tensor, Tensor]] = []
    for arrival in arrivals:
        for part, x, y in _examples(layer, arrival, found):
            weights = torch.full(x.shape[:2], _EVEN)
            if mean_power and arrival.number in found.powers:
                weights += found.powers[arrival.number][part] * (_POWERS / mean_power)
                mixtures = found.mixtures[arrival.number][part].to(x)
                mixtures *= (_MIXTURES / mean_power) ** 0.5
                ones = mixtures.sum(2).view(-1, 1)
                pending.append(((mixtures @ x).flatten(0, 1), (mixtures @ y).flatten(0, 1), ones))
            chances = (weights * (count / positions / (_EVEN + _POWERS))).clamp_max(1)
            chosen = torch.rand(chances.shape, generator=generator) < chances
            roots = (weights / chances)[chosen, None].sqrt().to(x.device)
            pending.append((x[chosen] * roots, y[chosen] * roots, roots))
            if sum(len(rows[0]) for rows in pending) >= _ROWS_AT_ONCE:
                yield _joined(pending)
    if pending:
        yield _joined(pending)


def _joined(pending: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    x, y, ones = map(torch.cat, zip(*pending, strict=True))
    pending.clear()
    return x, y, ones


def _examples(
    layer: Layer, arrival: Arrival, found: Sensitivity
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a few examples at a time: their inputs and aims, as [examples, positions, values]."""
    y = arrival.wanted.float()
    if not y.numel():
        return
    join, (original, changed) = found.joins.get(arrival.number), arrival.streams
    if join and join.stream in original and join.stream in changed:
        y = y + join.change_for(original[join.stream].float() - changed[join.stream])
    y = by_position(layer, y)
    x = arrival.inputs
    if isinstance(layer, nn.Conv2d):
        x = F.pad(x.reshape(-1, *x.shape[-3:]), layer._reversed_padding_repeated_twice)
        sizes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
        for axis, (side, stride, dilation) in enumerate(sizes, 2):
            x = x.unfold(axis, dilation * (side - 1) + 1, stride)[..., ::dilation]
        x = x.permute(0, 2, 3, 1, 4, 5)
    else:
        x = by_position(layer, x)
    step = max(1, _ELEMENTS_AT_ONCE // x[0].numel())
    for start in range(0, len(y), step):
        part = slice(start, start + step)
        yield part, x[part].reshape(*y[part].shape[:2], -1).float(), y[part]
