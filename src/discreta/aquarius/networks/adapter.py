"""All that training, sampling and export know of a denoiser. Each family has an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.errors import DiscretaError

Keywords = Mapping[str, Any]
Network = Any
"""A module of the adapter's own family, whose attributes torch's types cannot tell."""


class Ends(NamedTuple):
    """What a network takes and gives, which the encoders and the process decide."""

    channels: int
    text_width: int
    bounded: bool = False
    """Whether the output is a clean image, and is held to the range of one."""


class Adapter(ABC):
    can_be_captured = True
    """Whether a call is known to be fit for a CUDA graph."""

    @abstractmethod
    def predict(self, network: Network, x: Tensor, timesteps: Tensor, text: Conditioning) -> Tensor:
        """Return the output for `x` [B, C, H, W]. `network` may be wrapped, as by DDP."""

    @abstractmethod
    def blocks(self, network: Network) -> list[nn.Module]:
        """Return the modules whose outputs show whether training runs away."""

    def time_outputs(self, network: Network, timesteps: Tensor) -> dict[str, Tensor]:
        """Return, by name, the outputs [steps, width] of layers that see the timestep alone."""
        return {}

    def text_outputs(self, network: Network, context: Tensor) -> dict[str, Tensor]:
        """Return, by name, the outputs of layers that see the text alone."""
        return {}

    def is_bounded(self, network: Network) -> bool:
        return False

    def check_fit(self, network: Network, ends: Ends) -> None:  # noqa: B027
        """Raise if the network is known not to have these ends."""

    def device(self, network: Network) -> torch.device:
        return network.device

    def dtype(self, network: Network) -> torch.dtype:
        return network.dtype

    def checkpoint_gradients(self, network: Network) -> None:
        network.enable_gradient_checkpointing()


class ConfiguredAdapter(Adapter):
    """For a family that a config or a file can build. `keywords` are those of its class."""

    defaults: ClassVar[Keywords] = {}
    """Keys of the config in which the family differs from the UNet."""

    @abstractmethod
    def blueprint(self, model: Keywords, ends: Ends) -> Blueprint:
        """Return a new network's class and low-bit layers, for the keys of a config's `model`."""

    @abstractmethod
    def shape(self, keywords: Keywords) -> dict[str, Any]:
        """Return the keys of `model` that state such a network's shape."""

    @abstractmethod
    def stated_ends(self, keywords: Keywords) -> Ends: ...

    def is_bounded(self, network: Network) -> bool:
        return self.stated_ends(network.config).bounded

    def check_fit(self, network: Network, ends: Ends) -> None:
        self.check_ends(network.config, ends)

    def check_ends(self, keywords: Keywords, ends: Ends) -> None:
        """Raise unless such a network can have these ends. Its output need not be bounded."""
        own = self.stated_ends(keywords)
        if own[:2] != ends[:2]:
            raise DiscretaError(
                f"the network takes text {own.text_width} wide and {own.channels} latent channels, "
                f"but the encoders give {ends.text_width} and {ends.channels}"
            )
        if own.bounded and not ends.bounded:
            raise DiscretaError("the network's output is bounded, so it must predict x0")

    def stride(self, keywords: Keywords) -> int:
        """Return the number of which the sides of `x` must be multiples."""
        return 1
