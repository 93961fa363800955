"""The UNet as a sampler calls it: with the work that no step changes done once an image."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.networks.unet import predict, text_outputs, time_outputs


@dataclass(frozen=True)
class StepInputs:
    """All that one step reads, apart from the weights."""

    sample: Tensor
    timestep: Tensor
    time_row: Tensor
    """This step's outputs of the layers that see the time alone, side by side."""
    context: Tensor
    mask: Tensor | None
    text: dict[str, Tensor]
    """The outputs of the layers that see the text alone, by the layer's name."""


class Denoiser:
    """The network's output at each of `timesteps`, for one batch of prompts.

    It never changes the UNet, so any number of denoisers may use one at the same time.
    """

    def __init__(
        self, unet: Any, timesteps: Sequence[int], context: Tensor, mask: Tensor | None
    ) -> None:
        self.unet, self._context, self._mask = unet, context.to(unet.dtype), mask
        self._timesteps = torch.tensor(timesteps, device=context.device)
        self._text = text_outputs(unet, self._context)
        timed = time_outputs(unet, self._timesteps)
        self._widths = {name: rows.shape[1] for name, rows in timed.items()}
        self._time_rows = torch.cat(list(timed.values()), 1)

    def __call__(self, sample: Tensor, step: int) -> Tensor:
        return self.run(self.inputs(sample, step)).float()

    def inputs(self, sample: Tensor, step: int) -> StepInputs:
        timestep, row = self._timesteps[step : step + 1], self._time_rows[step : step + 1]
        sample = sample.to(self.unet.dtype, memory_format=torch.channels_last)
        return StepInputs(sample, timestep, row, self._context, self._mask, self._text)

    def run(self, inputs: StepInputs) -> Tensor:
        pieces = inputs.time_row.split(list(self._widths.values()), 1)
        unet = with_cached_outputs(
            self.unet, inputs.text | dict(zip(self._widths, pieces, strict=True))
        )
        return predict(unet, inputs.sample, inputs.timestep, inputs.context, inputs.mask)


class _Cached(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def forward(self, *_: object) -> Tensor:
        return self.value


def with_cached_outputs(model: nn.Module, outputs: Mapping[str, Tensor]) -> nn.Module:
    """Return a view of `model`, in which the named layers give the outputs computed ahead.

    diffusers has no argument for them. Only the containers above those layers are copied.
    """
    below: dict[str, dict[str, Tensor]] = {}
    for name, output in outputs.items():
        child, _, rest = name.partition(".")
        below.setdefault(child, {})[rest] = output
    view = copy.copy(model)
    view._modules = model._modules | {
        child: _Cached(named[""])
        if "" in named
        else with_cached_outputs(getattr(model, child), named)
        for child, named in below.items()
    }
    return view
