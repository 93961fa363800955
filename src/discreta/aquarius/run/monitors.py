"""Signs of how low-bit training is going, and the guards that act on them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.lowbit.layers import low_bit_layers
from discreta.aquarius.lowbit.packing import pack_base3, unpack_base3
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.networks.families import adapter_of
from discreta.errors import DiscretaError
from discreta.training.shards import whole

MAX_ACTIVATION = 1e4
MIN_DEPENDENCE = 1e-4
STRIKES = 3


class CodeWatch:
    """Follows the codes from one log to the next. `previous` holds them, packed."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = low_bit_layers(model)
        self.previous: dict[str, Tensor] = {}

    def measure(self) -> dict[str, float]:
        """Return the share of codes that are zero, and that changed since the last call."""
        total, zeros, flips = 0, [], []
        for name, layer in self.layers.items():
            latent = (whole(getattr(layer, own)) for own in layer.quantizer.reads)
            codes = layer.quantizer.quantize(*latent).codes.reshape(-1)
            total += len(codes)
            zeros.append(len(codes) - codes.count_nonzero())
            if name in self.previous:
                before = unpack_base3(self.previous[name].to(codes.device), len(codes))
                flips.append((codes != before).count_nonzero())
            self.previous[name] = pack_base3(codes)
        counts = {"zero_share": zeros, "flip_share": flips}
        return {
            key: int(torch.stack(found).sum()) / total for key, found in counts.items() if found
        }


def probe(network: nn.Module, shape: torch.Size, text: Conditioning) -> dict[str, float]:
    """Return the largest activation, and how far two inputs' outputs differ, for fixed noise."""
    adapter = adapter_of(network)
    noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    noise = noise.to(adapter.device(network))
    timesteps = torch.full((2,), Process.length // 4, device=noise.device)
    text = text.map(lambda part: part.to(noise.device)).repeat(2)
    peaks: list[Tensor] = []
    with ExitStack() as hooks:
        for block in adapter.blocks(network):
            hook = block.register_forward_hook(lambda _, __, out: peaks.append(out.abs().max()))
            hooks.enter_context(hook)
        first, second = adapter.predict(network, noise, timesteps, text)
    dependence = (first - second).norm() / first.norm().clamp_min(1e-12)
    return {
        "max_activation": float(torch.stack(peaks).max().nan_to_num(3e38)),
        "input_dependence": float(dependence.nan_to_num(0)),
    }


def enforce_guards(rows: Sequence[Mapping[str, Any]]) -> None:
    """Raise if the last three checks all show a runaway, or all a collapse."""
    recent = rows[-STRIKES:]
    if len(recent) < STRIKES:
        return
    if all(row["max_activation"] > MAX_ACTIVATION for row in recent):
        finding = f"ran away: activations passed {MAX_ACTIVATION:g}"
    elif all(row["input_dependence"] < MIN_DEPENDENCE for row in recent):
        finding = f"collapsed: the output's dependence on the input fell under {MIN_DEPENDENCE:g}"
    else:
        return
    raise DiscretaError(
        f"training {finding} in {STRIKES} checks in a row, so it stopped. The checkpoints are "
        "kept; lower optimizer.lr, or set evaluation.guards=false to go on"
    )
