"""A network as a sampler calls it: with the work that no step changes done once an image."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from discreta.aquarius.diffusion.network_state import NetworkState
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.networks.families import adapter_of


@dataclass(frozen=True)
class StepInputs:
    """All that one step reads, apart from the weights."""

    sample: Tensor
    timestep: Tensor
    time_row: Tensor
    """This step's outputs of the layers that see the time alone, side by side."""
    text: Conditioning
    text_outputs: dict[str, Tensor]
    """The outputs of the layers that see the text alone, by the layer's name."""


class Denoiser:
    """The network's output at each of `timesteps`, for one batch of prompts.

    It never changes the network, so any number of denoisers may use one at the same time. Nothing
    is computed ahead for a network with a user's code in it, which may give a layer other inputs.
    """

    def __init__(
        self,
        network: nn.Module,
        timesteps: Sequence[int],
        text: Conditioning,
        state: NetworkState | None = None,
    ) -> None:
        self.network = network
        self._adapter = adapter = adapter_of(network)
        self._dtype = adapter.dtype(network)
        context = None if text.context is None else text.context.to(self._dtype)
        self._text = Conditioning(context, text.mask)
        self.state = state or NetworkState(network)
        is_plain = not self.state.has_users_code
        self._text_outputs: dict[str, Tensor] = {}
        if is_plain and context is not None:
            self._text_outputs = adapter.text_outputs(network, context)
        self._timesteps = torch.tensor(timesteps, device=adapter.device(network))
        timed = adapter.time_outputs(network, self._timesteps) if is_plain else {}
        self._widths = {name: rows.shape[1] for name, rows in timed.items()}
        self._time_rows = torch.cat([*timed.values()] or [self._timesteps[:, None]], 1)

    def __call__(self, sample: Tensor, step: int) -> Tensor:
        return self.run(self.inputs(sample, step)).float()

    def is_outdated(self) -> bool:
        """Return whether the network has changed since a part of its work was done ahead."""
        return not self.state.has_users_code and self.state.has_changed()

    def inputs(self, sample: Tensor, step: int) -> StepInputs:
        now = slice(step, step + 1)
        sample = sample.to(self._dtype, memory_format=torch.channels_last)
        timed = self._timesteps[now], self._time_rows[now]
        return StepInputs(sample, *timed, self._text, self._text_outputs)

    def run(self, inputs: StepInputs) -> Tensor:
        if not (self._widths or inputs.text_outputs):
            return self._adapter.predict(self.network, inputs.sample, inputs.timestep, inputs.text)
        pieces = inputs.time_row.split(list(self._widths.values()), 1)
        outputs = inputs.text_outputs | dict(zip(self._widths, pieces, strict=True))
        network = with_cached_outputs(self.network, outputs)
        return self._adapter.predict(network, inputs.sample, inputs.timestep, inputs.text)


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
