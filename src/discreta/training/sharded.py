"""`train.shard`: each rank holds a share of every weight, through torch's FSDP2.

A block's weights are gathered for its forward pass and again for its backward pass, and freed after
each. The gradients, the optimizer's state and the average are divided as the weights are.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils import swap_tensors
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from discreta.errors import DiscretaError, first_line
from discreta.training.lockstep import REMEDY, require_lockstep
from discreta.training.streamed import Streamed
from discreta.training.supplied import independent_copy
from discreta.training.world import World, may_leave_parameters_unused

# Shares of the model. A larger block has the blocks inside it gathered one by one, and a smaller
# one is not worth an exchange of its own.
_LARGEST_BLOCK = 1 / 8
_SMALLEST_BLOCK = 1 / 1024


class Sharded:
    """A `Placement`. The model may be on the CPU: it goes to the device a block at a time."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.parallel = model
        self.world = world
        world.wait()  # for the first rank, which may be the only one to have made weights
        for buffer in model.buffers():
            self._take_from_first(buffer)
        self._skeleton = _copy(model, lambda _, weight: torch.empty_like(weight, device="meta"))
        blocks = blocks_of(model) | {"the network": model}
        # FSDP cannot divide a single number.
        scalars = {parameter for parameter in model.parameters() if not parameter.ndim}
        mesh = init_device_mesh(world.device.type, (world.size,))
        for block in blocks.values():
            for parameter in block.parameters():
                if not isinstance(parameter, DTensor):
                    self._take_from_first(parameter)
            block.register_forward_hook(_leave_block)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
        for scalar in scalars:
            if scalar.requires_grad:
                scalar.register_hook(self._mean_over_ranks)
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                _keep_no_copy_of_weight(layer)
        if may_leave_parameters_unused(model):
            require_lockstep(model, blocks, world)

    @contextmanager
    def one_pass(self, is_last: bool) -> Iterator[None]:
        """Every pass exchanges its gradients, or they would pile up whole."""
        try:
            yield
        except RuntimeError as error:
            if "DTensor" not in str(error):
                raise
            raise DiscretaError(
                "with train.shard, a member of a ModuleList or a Sequential has its weights only "
                f"while it is called, and the network uses one outside that call; {REMEDY} "
                f"({first_line(error)})"
            ) from error

    def twin(self) -> nn.Module:
        weights = dict(self.parallel.named_parameters())
        return _copy(self._skeleton, lambda name, _: weights[name].detach().clone())

    def usable(self, twin: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
        model = _copy(self._skeleton, lambda name, _: Streamed(weights[name], self.world.device))
        streamed = dict(model.named_parameters(remove_duplicate=False))
        model.load_state_dict({k: v for k, v in weights.items() if k not in streamed}, strict=False)
        return model

    def _take_from_first(self, tensor: Tensor) -> None:
        if tensor.is_meta:
            room = torch.empty_like(tensor, device=self.world.device)
            is_weight = isinstance(tensor, nn.Parameter)
            swap_tensors(tensor, nn.Parameter(room, tensor.requires_grad) if is_weight else room)
        tensor.data = tensor.data.to(self.world.device).contiguous()
        dist.broadcast(tensor.data, 0)

    def _mean_over_ranks(self, gradient: Tensor) -> Tensor:
        mean = gradient / self.world.size
        dist.all_reduce(mean)
        return mean


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules whose weights are gathered together, inner ones before outer ones.

    They are members of lists, since those are used by calling them, and they share no weight with
    the rest. What is in no block is gathered for the whole of a pass.
    """
    total, everywhere = _size(model), _uses(model)

    def below(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            is_block = (
                isinstance(parent, nn.ModuleList | nn.Sequential)
                and type(child).forward is not nn.Module.forward
                and not (name == "0" and _has_embedding(child))
                and _size(child) >= _SMALLEST_BLOCK * total
                and all(everywhere[weight] == count for weight, count in _uses(child).items())
            )
            if not is_block or _size(child) > _LARGEST_BLOCK * total:
                yield from below(child, f"{prefix}{name}.")
            if is_block:
                yield prefix + name, child

    return dict(below(model, ""))


def _has_embedding(module: nn.Module) -> bool:
    """A network may use its first block's table itself, as diffusers' DiT does for its labels."""
    return any(isinstance(layer, nn.Embedding) for layer in module.modules())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _copy(model: nn.Module, weight_for: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """Return a copy of all but the parameters, which `weight_for` gives."""
    instead = {
        parameter: nn.Parameter(weight_for(name, parameter), requires_grad=False)
        for name, parameter in model.named_parameters()
    }
    return independent_copy("the model", model, instead)


def _leave_block(block: nn.Module, inputs: object, output: Any) -> Any:
    """Drop autocast's copies of the weights, and return the output without views.

    FSDP learns from a hook on the output when to gather the weights again, and a view that is
    changed in place loses its hooks.
    """
    torch.clear_autocast_cache()
    return tree_map_only(Tensor, lambda x: x if x._base is None else x.clone(), output)


def _keep_no_copy_of_weight(layer: nn.Module) -> None:
    """Have the backward pass quantize or cast the weight again, which torch would otherwise keep.

    Kept, those copies would add up to a whole model. The product itself is not computed again.
    """
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
