"""Sharded ranks must all take one path through a network. One that strays would hang the rest."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from discreta.errors import DiscretaError, first_few
from discreta.training.world import World

REMEDY = "change that, or set train.shard=false, with which the run can also resume"


def require_lockstep(model: nn.Module, blocks: Mapping[str, nn.Module], world: World) -> None:
    """Have `model` raise on every rank once they call other blocks, or use other parameters."""
    names: dict[Tensor, str] = {}

    def agree(done: set[str]) -> None:
        by_rank = world.gather(done)
        if odd := set.union(*by_rank) - set.intersection(*by_rank):
            raise DiscretaError(
                "with train.shard, every rank must use the same layers and parameters in a pass, "
                f"and the network branches at {first_few(sorted(odd), 3)}; {REMEDY}"
            )

    def enter(name: str, *_: object) -> None:
        agree({name})

    def note_gathered(prefix: str, block: nn.Module, _: object) -> None:
        names.update((weight, name) for name, weight in block.named_parameters(prefix))

    def leave(_: nn.Module, __: object, output: Any) -> None:
        agree({"the end of the pass"})
        agree({names[leaf] for leaf in _leaves(output) if leaf in names})

    for name, block in blocks.items():  # before FSDP's own hook, and after it
        block.register_forward_pre_hook(partial(enter, name), prepend=True)
        block.register_forward_pre_hook(partial(note_gathered, "" if block is model else name))
    model.register_forward_hook(leave)


def _leaves(output: Any) -> Iterator[Tensor]:
    """Yield the tensors that a backward pass from `output` would give gradients."""
    waiting: list[Any] = [getattr(tensor, "grad_fn", None) for tensor in tree_leaves(output)]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
