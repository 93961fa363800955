"""The user's own denoiser, of which nothing is known but its call."""

import torch
from torch import Tensor, nn

from discreta.aquarius.networks.adapter import Adapter, Network
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.errors import DiscretaError


class SuppliedAdapter(Adapter):
    """It calls `module(x, timesteps, context, mask)`, with a whole timestep for each image."""

    can_be_captured = False

    def predict(self, network: Network, x: Tensor, timesteps: Tensor, text: Conditioning) -> Tensor:
        context, mask = text
        if context is not None and mask is None:
            mask = context.new_ones(context.shape[:2], dtype=torch.bool)
        # `view` is common in such code, and fails on the channels-last layout of our own networks.
        output = network(x.contiguous(), timesteps.expand(len(x)).contiguous(), context, mask)
        if not isinstance(output, Tensor) or output.shape != x.shape:
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise DiscretaError(
                f"network(x, timesteps, context, mask) must return a tensor like x, "
                f"{list(x.shape)}, and returned {found}"
            )
        return output

    def blocks(self, network: Network) -> list[nn.Module]:
        return [network, *(m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d))]

    def device(self, network: Network) -> torch.device:
        return network.device if _states(network, "device") else next(network.parameters()).device

    def dtype(self, network: Network) -> torch.dtype:
        return network.dtype if _states(network, "dtype") else next(network.parameters()).dtype

    def checkpoint_gradients(self, network: Network) -> None:
        if not hasattr(network, "enable_gradient_checkpointing"):
            raise DiscretaError(
                "model.gradient_checkpointing needs a network with a method "
                "enable_gradient_checkpointing; or use torch.utils.checkpoint in its forward"
            )
        network.enable_gradient_checkpointing()


def _states(network: nn.Module, name: str) -> bool:
    """A packed model does, as it may have no parameter left. A plain attribute may be stale."""
    return isinstance(getattr(type(network), name, None), property)
