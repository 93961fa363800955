"""Aquarius's own families of networks, and which adapter a network has."""

import inspect

from diffusers import UNet2DConditionModel, UNet2DModel

from discreta.aquarius.networks.adapter import Adapter, ConfiguredAdapter, Network
from discreta.aquarius.networks.dit import DIT, AquariusDiT, DiTAdapter
from discreta.aquarius.networks.pixel_unet import PixelUNet
from discreta.aquarius.networks.supplied import SuppliedAdapter
from discreta.aquarius.networks.unet import PIXEL_UNET, UNET, UnconditionalUNetAdapter, UNetAdapter

OWN = (UNET, PIXEL_UNET, DIT)
FAMILIES: dict[str, ConfiguredAdapter] = {"unet": UNetAdapter(), "dit": DiTAdapter()}
"""By the value of `model.family`."""
_ADAPTERS = {
    inspect.unwrap(kind.forward): adapter
    for kind, adapter in {
        UNet2DConditionModel: FAMILIES["unet"],
        PixelUNet: FAMILIES["unet"],
        UNet2DModel: UnconditionalUNetAdapter(),
        AquariusDiT: FAMILIES["dit"],
    }.items()
}


def adapter_of(network: Network) -> Adapter:
    """Return the adapter of a module or its class. A subclass with its own `forward` is foreign."""
    kind = network if isinstance(network, type) else type(getattr(network, "_orig_mod", network))
    forward = getattr(kind, "forward", None)
    return _ADAPTERS.get(forward and inspect.unwrap(forward), SuppliedAdapter())
