"""Aquarius: text-to-image diffusion whose weights are ternary from the first step."""

from discreta.aquarius.config import Config
from discreta.aquarius.lowbit.packing import pack_base3, unpack_base3
from discreta.aquarius.lowbit.quantizer import fake_quantize, quantize
from discreta.aquarius.lowbit.selection import make_lowbit
from discreta.aquarius.networks.unet import build_unet
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.run.workflow import train
from discreta.aquarius.storage.packed_model import load_packed, save_packed

__all__ = [
    "AquariusPipeline",
    "Config",
    "build_unet",
    "fake_quantize",
    "load_packed",
    "make_lowbit",
    "pack_base3",
    "quantize",
    "save_packed",
    "train",
    "unpack_base3",
]
