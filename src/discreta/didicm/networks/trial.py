"""Trial passes through a library's backbone, which find out what its config does not tell."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from discreta.didicm.networks.conditioning import ConditionedStages, ScoreNetwork
from discreta.errors import DiscretaError, first_line

_USE_THE_HEAD = "so the label and the noise cannot enter there; use model.conditioning=head"


@torch.no_grad()
def measured_width(trunk: nn.Module, name: str, side: int, count: int = 1) -> int:
    """Return how many features `trunk` makes of each of `count` images, 1 or 2."""
    with _trying(trunk, name, side) as images:
        features = trunk.eval()(images[:count])
        if not isinstance(features, Tensor) or not features.is_floating_point():
            kind = features.dtype if isinstance(features, Tensor) else type(features).__name__
            raise DiscretaError(f"it gives {kind}, where a float tensor [B, D] is needed")
        if features.ndim != 2 or len(features) != count or not features.numel():
            raise DiscretaError(f"it gives no vector for an image, but {list(features.shape[1:])}")
        return features.shape[1]


@torch.no_grad()
def check(network: nn.Module, name: str, side: int) -> None:
    """Refuse a network that fails at this size, draws at random, or misses a stage's shift."""
    with _trying(network, name, side) as images, ExitStack() as hooks:
        reached: set[str] = set()
        stages = network.stages if isinstance(network, ConditionedStages) else []
        modules = dict(network.named_modules(remove_duplicate=False))
        if absent := [stage for stage in stages if f"trunk.{stage}" not in modules]:
            raise DiscretaError(f"it has no stage '{absent[0]}', which it lists, {_USE_THE_HEAD}")
        for stage in stages:
            hook = partial(_check_stage, network, stage, reached)
            hooks.enter_context(network.get_submodule(f"trunk.{stage}").register_forward_hook(hook))
        first = _output(network.eval(), images[:1])
        if missed := [stage for stage in stages if stage not in reached]:
            raise DiscretaError(f"it never calls its stage '{missed[0]}', {_USE_THE_HEAD}")
        if not torch.allclose(first, _output(network, images[:1]), 1e-4, 1e-6, equal_nan=True):
            raise DiscretaError("its output for the same image changes from one pass to the next")


@torch.enable_grad()
def freeze_unused(network: nn.Module, name: str, side: int) -> None:
    """Freeze the parameters that get no gradient, for which several ranks would wait in vain."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with _trying(network, name, side) as images:
        total = _output(network.train(), images).sum()
        gradients = torch.autograd.grad(total, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)


def _output(network: nn.Module, images: Tensor) -> Tensor:
    if not isinstance(network, ScoreNetwork):
        return network(images)
    return network(images, torch.zeros(len(images), dtype=torch.long), torch.ones(len(images)))


def _check_stage(
    network: nn.Module, stage: str, reached: set[str], *call: nn.Module | object
) -> None:
    assert isinstance(network, ConditionedStages)
    output = call[-1]
    channels = network.shifts[network.stages.index(stage)].out_features
    if not isinstance(output, Tensor) or output.shape[network.channel_axis(output)] != channels:
        raise DiscretaError(
            f"its stage '{stage}' does not give the {channels} channels that it lists, "
            + _USE_THE_HEAD
        )
    reached.add(stage)


@contextmanager
def _trying(module: nn.Module, name: str, side: int) -> Iterator[Tensor]:
    """Yield two images. Then put back the modes, batch statistics and random state."""
    modes = {part: part.training for part in module.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers() if not is_lazy(buffer)]
    try:
        with torch.random.fork_rng(devices=[]):
            yield torch.randn(2, side, side, 3).permute(0, 3, 1, 2)  # as batches are laid out
    except DiscretaError as error:
        raise DiscretaError(f"model.backbone '{name}' cannot be used: {error}") from None
    except Exception as error:  # the models raise errors of many families
        raise DiscretaError(
            f"model.backbone '{name}' fails on an image of {side} px: "
            f"{first_line(error).rstrip('.')}. Try the data.image_size that it was made for, or "
            "another backbone"
        ) from error
    finally:
        for part, mode in modes.items():
            part.training = mode
        for buffer, value in buffers:
            buffer.detach().copy_(value)
