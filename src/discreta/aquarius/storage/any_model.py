"""Saving and loading any module. diffusers is imported only for a model that is built on it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from discreta.aquarius.lowbit.backend_table import BACKENDS
from discreta.aquarius.lowbit.packed_state import PackedState, state_of
from discreta.aquarius.storage.hub import model_here_or_on_hub
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.provenance import shareable
from discreta.console import note, warn
from discreta.devices import fastest_dtype, resolve_device
from discreta.errors import DiscretaError
from discreta.files import PathLike


def as_model_file(model: nn.Module) -> ModelFile:
    """Return a model's packed form. A loaded one has it, and must not be quantized again."""
    model = getattr(model, "_orig_mod", model)  # from under torch.compile
    if state := state_of(model):
        if state.adapters:
            raise DiscretaError(
                "a packed file holds no LoRA; keep the LoRA's own file, and unload it before saving"
            )
        return _without_paths(state.current_file(model))  # type: ignore[arg-type]
    return ModelFile.from_unet(model)


def _without_paths(file: ModelFile) -> ModelFile:
    """A file that names an encoder by its place on this machine is saved as a UNet alone."""
    sections = file.pipeline or {}
    names = [sections.get("text", {}).get("encoder"), sections.get("latents", {}).get("vae")]
    is_placed = any(name and Path(name).is_absolute() for name in names)
    pipeline = None if is_placed else file.pipeline
    return replace(file, pipeline=pipeline, training=shareable(file.training))


def save_packed(module: nn.Module, path: PathLike, *, compact: bool = False) -> None:
    """Write a module from `make_lowbit`, `build_unet` or `load_packed` to one file.

    With `compact`, a UNet's time-embedding path is stored in 8 bits.
    """
    file = as_model_file(module)
    if file.mode == "float" and not state_of(module):
        warn("no layer is low-bit, so all weights are stored in 16 bits; call make_lowbit first")
    (file.compacted() if compact else file).write(Path(path).expanduser())


def load_packed(
    path: PathLike,
    backend: str = "auto",
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    into: nn.Module | None = None,
) -> Any:
    """Return the model of a packed file, a model folder or a hub id, in evaluation mode.

    A file can build diffusers' models. For any other, pass a module like the one that was saved as
    `into`, which is changed in place. By default Aquarius's UNets compute in the fastest `dtype`,
    and other models in float32.
    """
    target = resolve_device(device)
    file = ModelFile.read(location := model_here_or_on_hub(path, with_encoders=False))
    if into is None or "diffusers" in sys.modules:  # `into` may then hold blocks that it fuses
        from discreta.aquarius.storage.packed_classes import PackedModel
    if into is None:
        if dtype is None and backend == "auto" and _would_be_narrowed_in_vain(file, target):
            dtype = torch.float32
        return PackedModel.build(file, backend, target, dtype)
    check_fit(file, into, location)
    state = PackedState(file, into, is_foreign=True, note=note)
    state.fill(into, backend, target, dtype)
    state.take_over(into)
    return into.eval()


def _would_be_narrowed_in_vain(file: ModelFile, device: torch.device) -> bool:
    """A UNet too small for `native` gains nothing from 16 bits, which its pipeline may not take."""
    if device.type != "cpu" or fastest_dtype(device) == torch.float32 or file.mode == "float":
        return False
    layers = file.blueprint.low_bit(file.blueprint.skeleton()).values()
    return BACKENDS["native"].module.is_tiny_unet([layer.weight.shape for layer in layers])


def check_fit(file: ModelFile, module: nn.Module, shown: PathLike) -> None:
    if state_of(module):
        raise DiscretaError("this module is packed already; pass one that is newly built")
    try:
        file.check(module)
    except DiscretaError as error:
        raise DiscretaError(f"{shown} does not fit this module: {error}") from error
