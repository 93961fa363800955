"""Which adapter a network has."""

from diffusers import UNet2DModel

from discreta.aquarius.networks.adapter import Adapter, Network
from discreta.aquarius.networks.unet import UnconditionalUNetAdapter, UNetAdapter

FAMILIES: dict[str, Adapter] = {"unet": UNetAdapter()}
"""Those that a config can build."""


def adapter_of(network: Network) -> Adapter:
    """Return the adapter of a module, or of a class of modules."""
    kind = network if isinstance(network, type) else type(getattr(network, "_orig_mod", network))
    return UnconditionalUNetAdapter() if issubclass(kind, UNet2DModel) else FAMILIES["unet"]
