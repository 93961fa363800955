"""What a user has changed in a packed model since it was filled."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.layers import low_bit_layers
from discreta.aquarius.lowbit.packed_file import PackedFile, stored_tensors
from discreta.errors import DiscretaError, first_few


def with_changes(
    file: PackedFile, model: nn.Module, as_filled: Iterable[tuple[str, Tensor]]
) -> PackedFile:
    """Return `file` with the model's changes to its unquantized tensors. Refuse any other."""
    state = stored_tensors(model)
    tensors = dict(file.tensors)
    refused = list(low_bit_layers(model))
    for key, before in as_filled:
        now = state.pop(key, before.new_empty(0))
        if torch.equal(now, before.to(now)):
            continue
        is_low_bit = f"{key.rpartition('.')[0]}.codes" in tensors and not key.endswith(".bias")
        is_storable = key in tensors and not is_low_bit and f"{key}_scales" not in tensors
        kept = now.detach().to("cpu", tensors[key].dtype, copy=True) if is_storable else None
        if kept is not None and kept.shape == tensors[key].shape and kept.isfinite().all():
            tensors[key] = kept
        else:
            refused.append(key)
    if refused := [*refused, *state]:
        raise DiscretaError(
            f"a packed model cannot keep the changes to {first_few(refused, 3)}: it stores "
            "finite biases, norms and 16-bit layers, and no others. To change low-bit weights, "
            "train on with model.init_from"
        )
    return replace(file, tensors=tensors)
