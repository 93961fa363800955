"""The teacher's denoiser, in memory or, if it would crowd the device, read from disk as it runs."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from discreta.aquarius.conversion.room import check_disk
from discreta.aquarius.lowbit.backends import total_memory
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.networks.adapter import Network
from discreta.console import note
from discreta.training.streamed import Streamed

_MOST_HELD = 0.5  # of the device's memory
_ALIGNMENT = 64  # bytes, as torch's own tensors have


def is_crowding(denoiser: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    count = sum(parameter.numel() for parameter in denoiser.parameters())
    return count * dtype.itemsize > _MOST_HELD * total_memory(device)


def own_denoiser(
    blueprint: Blueprint,
    weights: Mapping[str, Tensor],
    dtype: torch.dtype,
    device: torch.device,
    folder: Path,
) -> Network:
    """Return the denoiser with copies of `weights`, which may be changed in place.

    A large one has them in a nameless file in `folder`. The system keeps as much of that in memory
    as there is room for, and a GPU gets each weight only for the operation that uses it.
    """
    denoiser = blueprint.shell()
    blanks = {
        key: torch.empty_like(
            t, dtype=dtype if isinstance(t, nn.Parameter) else None, device="meta"
        )
        for key, t in denoiser.state_dict(keep_vars=True).items()
    }
    if is_crowding(denoiser, dtype, device):
        note("the denoiser would take over half of the memory, so its weights stay on disk")
        copies = {key: own.copy_(weights[key]) for key, own in _mapped(blanks, folder).items()}
        if device.type != "cpu":
            copies = {key: Streamed(own, device) for key, own in copies.items()}
    else:
        copies = {key: weights[key].to(device, t.dtype, copy=True) for key, t in blanks.items()}
    denoiser.load_state_dict(copies, assign=True)
    return denoiser.to(device).eval()


def _mapped(blanks: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
    sizes = [math.ceil(blank.nbytes / _ALIGNMENT) * _ALIGNMENT for blank in blanks.values()]
    check_disk(folder, sum(sizes), "the denoiser's weights", "choose another --out")
    with tempfile.TemporaryFile(dir=folder) as file:
        memory = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=sum(sizes)))
    return {
        key: part[: blank.nbytes].view(blank.dtype).view(blank.shape)
        for (key, blank), part in zip(blanks.items(), memory.split(sizes), strict=True)
    }
