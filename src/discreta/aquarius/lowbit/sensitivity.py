"""How much an error in each layer's output changes the model's output.

The gradient g of a random projection of the model's output tells, since the mean of (g·e)² is the
squared change that a small error e makes. One backward pass gives g for every layer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.fitting import block_size, rounded
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.residuals import Join, finding_joins
from discreta.errors import DiscretaError

Weigh = Callable[[Call, Tensor], Tensor]
"""A linear filter of an error in a call's output, which says how much each part of it matters."""
_LARGEST_BLOCK = 512
_MIXTURES = 32


@dataclass
class Sensitivity:
    """The dicts have an entry for each call, by its number."""

    outputs: Tensor
    """The diagonal blocks of the sum of ggᵀ over all positions."""
    moments: Tensor
    """The sums of x⁰, x¹ and x² for each channel of the inputs."""
    powers: dict[int, Tensor] = field(default_factory=dict)
    """|g|², as [examples, positions]."""
    mixtures: dict[int, Tensor] = field(default_factory=dict)
    """Random projections of g, as [examples, mixtures, positions]. They say which positions' errors
    add up: a tint over a whole picture matters more than noise of the same size."""
    joins: dict[int, Join] = field(default_factory=dict)
    bytes_used: int = 0
    """By the layer's inputs and outputs in all calls."""

    def harm(self, weight: Tensor, mode: str, group_size: int) -> float:
        """Estimate the squared error in the model's output from rounding this layer alone."""
        errors = weight.detach().float() - rounded(weight, mode, group_size).dequantize()
        errors = errors.square().reshape(*weight.shape[:2], -1).sum(2)
        _, mean, square = self.moments / self.moments[0].clamp_min(1)
        variances = (square - mean.square()).clamp_min(0).float()
        return float(self.outputs.diagonal(dim1=1, dim2=2).flatten() @ errors @ variances)


def by_position(layer: Layer, values: Tensor) -> Tensor:
    """Return a layer's inputs or outputs as [examples, positions, channels]."""
    if isinstance(layer, nn.Conv2d):
        return values.reshape(-1, *values.shape[-3:]).flatten(2).mT
    values = torch.atleast_2d(values)
    return values.reshape(len(values), values.shape[1:-1].numel(), values.shape[-1])


def scan(
    model: nn.Module, layers: Mapping[str, Layer], calls: Iterable[Call], weigh: Weigh | None = None
) -> Iterator[dict[str, Sensitivity]]:
    """Yield, after each call, the sensitivities of `layers` in all calls so far."""
    found = {name: _empty(layer) for name, layer in layers.items()}
    for number, call in enumerate(calls):
        normal = partial(torch.randn, generator=torch.Generator().manual_seed(number))
        zero = torch.zeros((), requires_grad=True)  # added to each output, for it to get a gradient
        with _frozen(model), torch.enable_grad(), ExitStack() as stack:
            used: set[Layer] = set()
            for name, layer in layers.items():
                then = partial(_see_gradient, found[name], number, normal, layer)
                hook = partial(_see_forward, found[name], zero, used, then)
                stack.enter_context(layer.register_forward_hook(hook))
            with finding_joins(model, layers) as joins:
                output = call.run(model).float()
            if not output.isfinite().all():
                raise DiscretaError("the model's output is not finite for a calibration input")
            output = weigh(call, output) if weigh else output
            if output.requires_grad:
                direction = normal(output.shape).to(output.device)
                torch.autograd.grad(output, zero, direction, allow_unused=True)
        for name, join in joins.items():
            found[name].joins[number] = join
        _gather([each.powers for each in found.values()], number)
        _gather([each.mixtures for each in found.values()], number)
        yield found


def _gather(stores: Sequence[dict[int, Tensor]], number: int) -> None:
    """Move a call's tensors into one. Scattered among its freed activations, they would keep the
    allocator from using that memory again."""
    if stores := [store for store in stores if number in store]:
        whole = torch.cat([store[number].flatten() for store in stores])
        parts = whole.split([store[number].numel() for store in stores])
        for store, part in zip(stores, parts, strict=True):
            store[number] = part.view(store[number].shape)


def _empty(layer: Layer) -> Sensitivity:
    outputs, inputs = layer.weight.shape[:2]
    size = block_size(outputs, _LARGEST_BLOCK)
    zeros = partial(torch.zeros, device=layer.weight.device)
    return Sensitivity(zeros(outputs // size, size, size), zeros(3, inputs))


def _see_forward(
    found: Sensitivity,
    zero: Tensor,
    used: set[Layer],
    see_gradient: Callable[[Tensor], None],
    layer: Layer,
    args: tuple[Tensor, ...],
    output: Tensor,
) -> Tensor:
    output = output + zero  # at every use, as gradient checkpointing must build one graph twice
    if layer in used or not args or not output.numel():
        return output
    used.add(layer)
    x = by_position(layer, args[0].detach()).float()
    found.moments[0] += x.shape[:2].numel()
    found.moments[1] += x.sum((0, 1))
    found.moments[2] += x.square().sum((0, 1))
    found.bytes_used += args[0].nbytes + output.nbytes
    if output.requires_grad:
        output.register_hook(see_gradient)
    return output


def _see_gradient(
    found: Sensitivity, number: int, normal: Callable[..., Tensor], layer: Layer, gradient: Tensor
) -> None:
    g = by_position(layer, gradient).float().nan_to_num(0, 0, 0)  # fp16 can overflow
    blocks = g.reshape(-1, *found.outputs.shape[:2]).transpose(0, 1)
    found.outputs.baddbmm_(blocks.mT, blocks)
    found.powers[number] = torch.linalg.vector_norm(g, dim=2).square().cpu()
    count = min(_MIXTURES, g.shape[1])
    projections = normal(len(g), count, g.shape[2]).to(g.device) / count**0.5
    found.mixtures[number] = (projections @ g.mT).to("cpu", torch.bfloat16)


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Autograd then keeps no layer's inputs for the gradient of its weight."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in learning:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)
