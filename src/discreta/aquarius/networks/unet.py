"""The UNet, which is diffusers' own. This module alone knows what its layers are called."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from discreta.aquarius.lowbit.blueprint import Blueprint, Family
from discreta.aquarius.networks.adapter import ConfiguredAdapter, Ends, Keywords, Network
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.networks.pixel_unet import PixelUNet
from discreta.errors import DiscretaError, first_line

ORIGINAL = {
    "block_out_channels": (256, 512, 1024, 1024),
    "cross_attention_dim": 1024,
    "attention_head_dim": 8,  # despite the name, diffusers takes this as the number of heads
}
_SHAPE = {
    "channels": "block_out_channels",
    "layers_per_block": "layers_per_block",
    "heads": "attention_head_dim",
}
MAX_DIMENSION = 65_536
MAX_LEVELS = 8
MAX_BLOCKS = 256  # levels x layers x transformer layers; Stable Diffusion XL has 60


def build_unet(
    mode: str = "ternary", *, group_size: int = 128, **overrides: Any
) -> UNet2DConditionModel:
    """Return the 558M-parameter UNet, or with `overrides` another `UNet2DConditionModel`."""
    try:
        return Blueprint(family_of(overrides), architecture(overrides), mode, group_size).build()
    except (TypeError, ValueError) as error:
        raise DiscretaError(f"cannot build this UNet: {first_line(error)}") from error


def family_of(config: Keywords) -> Family:
    return PIXEL_UNET if "head_channels" in config else UNET


def residual_blocks(unet: nn.Module) -> dict[str, Network]:
    return {name: m for name, m in unet.named_modules() if name.split(".")[-2:-1] == ["resnets"]}


class UNetAdapter(ConfiguredAdapter):
    """For `UNet2DConditionModel`, and for `PixelUNet`, which adds a head to it."""

    def predict(self, network: Network, x: Tensor, timesteps: Tensor, text: Conditioning) -> Tensor:
        return network(x, timesteps, text.context, encoder_attention_mask=text.mask).sample

    def blocks(self, network: Network) -> list[nn.Module]:
        return list(residual_blocks(network).values())

    def blueprint(self, model: Keywords, ends: Ends) -> Blueprint:
        keywords = {keyword: model[key] for key, keyword in _SHAPE.items()}
        keywords |= {"in_channels": ends.channels, "out_channels": ends.channels}
        keywords["cross_attention_dim"] = ends.text_width
        if model["head_channels"]:
            keywords |= {"head_channels": model["head_channels"], "bounded": ends.bounded}
        family = family_of(keywords)
        return Blueprint(family, architecture(keywords), model["mode"], model["group_size"])

    def shape(self, keywords: Keywords) -> dict[str, Any]:
        found = {"layers_per_block": 2, **keywords}
        shape = {key: found.get(keyword) for key, keyword in _SHAPE.items()}
        return shape | {"family": "unet", "head_channels": found.get("head_channels", 0)}

    def stated_ends(self, keywords: Keywords) -> Ends:
        widths = keywords.get("encoder_hid_dim") or keywords.get("cross_attention_dim", 0)
        width = int(max(_numbers(widths)))
        return Ends(keywords.get("in_channels", 4), width, keywords.get("bounded", False))

    def time_outputs(self, network: Network, timesteps: Tensor) -> dict[str, Tensor]:
        embedding = network.time_embedding(network.time_proj(timesteps).to(network.dtype))
        outputs = {"time_embedding": embedding}
        if network.config.get("addition_embed_type") or network.class_embedding is not None:
            return outputs  # the blocks see more than the time
        if getattr(network, "time_embed_act", None) is not None:
            embedding = network.time_embed_act(embedding)
        for name, block in residual_blocks(network).items():
            if getattr(block, "time_emb_proj", None) is not None:
                seen = embedding if block.skip_time_act else block.nonlinearity(embedding)
                outputs[f"{name}.time_emb_proj"] = block.time_emb_proj(seen)
        return outputs

    def text_outputs(self, network: Network, context: Tensor) -> dict[str, Tensor]:
        context = network.process_encoder_hidden_states(context, {})
        ends = ("attn2.to_k", "attn2.to_v")
        return {name: m(context) for name, m in network.named_modules() if name.endswith(ends)}


class UnconditionalUNetAdapter(UNetAdapter):
    """For `UNet2DModel`, which comes from `convert`."""

    def predict(self, network: Network, x: Tensor, timesteps: Tensor, text: Conditioning) -> Tensor:
        return network(x, timesteps).sample

    def stride(self, keywords: Keywords) -> int:
        """It cannot join its levels again after halving an odd side."""
        return 2 ** (len(keywords["block_out_channels"]) - 1)


def architecture(overrides: Keywords) -> dict[str, Any]:
    """Return the UNet's keywords. Unless told otherwise, all levels but the deepest attend."""
    config: dict[str, Any] = {**ORIGINAL, **overrides}
    upper = len(config["block_out_channels"]) - 1
    config.setdefault("down_block_types", ["CrossAttnDownBlock2D"] * upper + ["DownBlock2D"])
    mirrored = [name.replace("Down", "Up") for name in reversed(config["down_block_types"])]
    config.setdefault("up_block_types", mirrored)
    return config


def _check_sizes(config: Keywords) -> None:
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


_TIME_PATH = frozenset({"time_embedding", "time_emb_proj"})
UNET = Family(UNet2DConditionModel, _check_sizes, _TIME_PATH | {"conv_in", "conv_out"}, _TIME_PATH)
PIXEL_UNET = replace(UNET, model_class=PixelUNet, full_precision=UNET.full_precision | {"head"})
