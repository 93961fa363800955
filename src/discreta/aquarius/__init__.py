"""Aquarius: text-to-image diffusion whose weights are ternary from the first step."""

from importlib import import_module
from typing import TYPE_CHECKING

from discreta.aquarius.storage import packed_model  # noqa: F401  saved pipelines name it

if TYPE_CHECKING:
    from discreta.aquarius.config import Config as Config
    from discreta.aquarius.lowbit.packing import pack_base3 as pack_base3
    from discreta.aquarius.lowbit.packing import unpack_base3 as unpack_base3
    from discreta.aquarius.lowbit.quantizer import fake_quantize as fake_quantize
    from discreta.aquarius.lowbit.quantizer import quantize as quantize
    from discreta.aquarius.lowbit.selection import make_lowbit as make_lowbit
    from discreta.aquarius.networks.unet import build_unet as build_unet
    from discreta.aquarius.pipeline.text_to_image import AquariusPipeline as AquariusPipeline
    from discreta.aquarius.run.study import study as study
    from discreta.aquarius.run.workflow import train as train
    from discreta.aquarius.storage.any_model import load_packed as load_packed
    from discreta.aquarius.storage.any_model import save_packed as save_packed
    from discreta.aquarius.storage.importing import import_pipeline as import_pipeline

_HOMES = {
    "AquariusPipeline": "pipeline.text_to_image",
    "Config": "config",
    "build_unet": "networks.unet",
    "fake_quantize": "lowbit.quantizer",
    "import_pipeline": "storage.importing",
    "load_packed": "storage.any_model",
    "make_lowbit": "lowbit.selection",
    "pack_base3": "lowbit.packing",
    "quantize": "lowbit.quantizer",
    "save_packed": "storage.any_model",
    "study": "run.study",
    "train": "run.workflow",
    "unpack_base3": "lowbit.packing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    """Import a public name at its first use, so that low-bit weights alone need no diffusers."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
