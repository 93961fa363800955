"""The UNet: diffusers' own, with low-bit layers swapped in."""

from collections.abc import Iterator, Mapping
from typing import Any

from diffusers import UNet2DConditionModel

from discreta.aquarius.lowbit.layers import make_low_bit
from discreta.aquarius.lowbit.quantizer import MODES
from discreta.errors import DiscretaError, first_line

ORIGINAL = {
    "block_out_channels": (256, 512, 1024, 1024),
    "cross_attention_dim": 1024,
    "attention_head_dim": 8,  # despite the name, diffusers takes this as the number of heads
}
MAX_DIMENSION = 65_536
MAX_LEVELS = 8
MAX_BLOCKS = 256  # levels x layers x transformer layers; Stable Diffusion XL has 60


def build_unet(
    mode: str = "ternary", *, group_size: int = 128, **overrides: Any
) -> UNet2DConditionModel:
    """Return the 558M-parameter UNet, or with `overrides` another `UNet2DConditionModel`."""
    if mode not in MODES:
        raise DiscretaError(f"unknown mode '{mode}'; choose {', '.join(MODES)}")
    try:
        unet = UNet2DConditionModel(**architecture(overrides))
    except (TypeError, ValueError) as error:
        raise DiscretaError(f"cannot build this UNet: {first_line(error)}") from error
    if mode != "float":
        make_low_bit(unet, mode, group_size)
    return unet


def architecture(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the UNet's keywords. Unless told otherwise, all levels but the deepest attend."""
    config: dict[str, Any] = {**ORIGINAL, **overrides}
    upper = len(config["block_out_channels"]) - 1
    config.setdefault("down_block_types", ["CrossAttnDownBlock2D"] * upper + ["DownBlock2D"])
    mirrored = [name.replace("Down", "Up") for name in reversed(config["down_block_types"])]
    config.setdefault("up_block_types", mirrored)
    check_sizes(config)
    return config


def check_sizes(config: Mapping[str, Any]) -> None:
    """Refuse a config that would take long to build, even without weights."""

    def largest(*keys: str) -> float:
        return max([1, *_numbers([config.get(key) for key in keys])])

    levels = len(config["block_out_channels"])
    depth = largest("transformer_layers_per_block", "reverse_transformer_layers_per_block")
    blocks = levels * largest("layers_per_block") * depth
    if levels > MAX_LEVELS or blocks > MAX_BLOCKS or largest(*config) > MAX_DIMENSION:
        raise DiscretaError(
            f"the UNet is beyond the limits of {MAX_LEVELS} levels, {MAX_BLOCKS} blocks, "
            f"and {MAX_DIMENSION:,} for any size"
        )


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield abs(value)
