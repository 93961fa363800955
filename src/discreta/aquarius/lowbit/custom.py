"""A user's own quantizer, held to what the file and the backends can keep exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from discreta.aquarius.lowbit.quantizer import Quantized, Quantizer, from_groups, straight_through
from discreta.errors import DiscretaError

GroupFunction = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Takes weights [G, group size], and returns their codes, in that shape, and G scales."""


@dataclass(frozen=True)
class CustomQuantizer(Quantizer):
    function: GroupFunction

    @torch.no_grad()
    def quantize(self, weight: Tensor, *learned: Tensor) -> Quantized:
        groups = _whole_groups(weight.detach().float(), self.group_size)
        with torch.autocast(weight.device.type, enabled=False):
            codes, scales = _as_tensors(self.function(groups), groups)
        # A group of zeros needs no scale, and a scale of zero no codes. A formula may give 0/0.
        scales = torch.where((codes == 0).all(1), scales.nan_to_num(0, 0, 0), scales).half()
        if self.mode == "binary":
            codes = torch.where((scales == 0)[:, None] & (codes == 0), 1, codes)
        codes = torch.where((scales == 0)[:, None] & codes.isnan(), 1, codes)
        codes = from_groups(torch.where((scales < 0)[:, None], -codes, codes), weight.shape)
        if not torch.compiler.is_compiling():
            self._check(weight, codes, scales)
        return Quantized(codes.to(torch.int8), scales.abs(), self.group_size)

    def fake_quantize(self, weight: Tensor, *learned: Tensor) -> Tensor:
        return straight_through(weight, self.quantize(weight).dequantize().to(weight.dtype))

    def latent_weight(self, weight: Quantized, dtype: torch.dtype) -> Tensor:
        """The function has no known inverse, so this is the better of two guesses."""
        values = weight.dequantize()
        guesses = values.to(dtype), weight.latent_weight(dtype)
        return min(guesses, key=lambda guess: float(self.quantize(guess).dequantize().dist(values)))

    def _check(self, weight: Tensor, codes: Tensor, scales: Tensor) -> None:
        is_code = codes.abs() == 1
        if self.mode == "ternary":
            is_code |= codes == 0
        if is_code.all() & scales.isfinite().all():
            return
        if not weight.isfinite().all():
            raise DiscretaError("cannot quantize weights that are not finite")
        if not is_code.all():
            allowed = "-1, 0 and 1" if self.mode == "ternary" else "-1 and 1"
            raise DiscretaError(
                f"the quantizer gave the code {float(codes[~is_code][0]) + 0:g}, and {self.mode} "
                f"codes are {allowed}"
            )
        raise DiscretaError(
            "the quantizer gave a scale that is not finite, or is above 65,504, the largest in fp16"
        )


def quantizer_with(function: GroupFunction | None, mode: str, group_size: int) -> Quantizer:
    """Return the quantizer that calls a user's `function`, or without one the usual quantizer."""
    if function is None:
        return Quantizer(mode, group_size)
    if not callable(function):
        raise DiscretaError(
            f"quantizer must be a function from groups to codes and scales, not {function!r:.40}"
        )
    return CustomQuantizer(mode, group_size, function)


def not_given(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Stands for a user's function that a record tells of, and cannot hold."""
    raise DiscretaError(
        "these weights were trained with a quantizer of your own, and any other would give another "
        "model; resume the run with aquarius.train(config, quantizer=...), which packs it"
    )


def _whole_groups(weight: Tensor, group_size: int) -> Tensor:
    """Return a copy in groups. A short last one is repeated, as zeros would bend its statistics."""
    flat = weight.reshape(-1)
    short = len(flat) % group_size
    filling = flat[-short:].repeat(group_size // short)[: group_size - short] if short else flat[:0]
    return torch.cat([flat, filling]).view(-1, group_size)


def _as_tensors(result: object, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return a function's codes [G, group size] and scales [G] in float32."""
    parts: list[Any] = list(result) if isinstance(result, tuple | list) else [result]
    if len(parts) != 2 or not all(isinstance(part, Tensor) for part in parts):
        kinds = ", ".join(type(part).__name__ for part in parts[:4])
        raise DiscretaError(f"the quantizer must return two tensors, codes and scales, not {kinds}")
    codes, scales = parts
    count = len(groups)
    if codes.shape != groups.shape or scales.shape not in ((count,), (count, 1)):
        raise DiscretaError(
            f"for weights {list(groups.shape)}, the quantizer must return codes of that shape and "
            f"{count} scales, and gave {list(codes.shape)} and {list(scales.shape)}"
        )
    return codes.to(groups).contiguous(), scales.to(groups).reshape(-1)
