"""A ternary training step against a full-precision one: forward, backward, clipping and AdamW."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from harness import hardware, interleaved, print_table

from discreta import aquarius
from discreta.aquarius.diffusion.process import Process
from discreta.devices import autocast, autocast_dtype, resolve_device

SMALL = {"block_out_channels": (64, 128), "layers_per_block": 1, "attention_head_dim": 4}
# Each recipe's UNet, latents and text.
RECIPES: dict[str, tuple[dict[str, Any], tuple[int, ...], tuple[int, int]]] = {
    "fashion_mnist": ({**SMALL, "in_channels": 48, "out_channels": 48}, (32, 48, 7, 7), (12, 384)),
    "coco": ({}, (15, 4, 64, 64), (32, 1024)),
}


def training_step(recipe: str, mode: str, device: torch.device) -> Callable[[], None]:
    keywords, shape, text = RECIPES[recipe]
    with device:
        unet = aquarius.build_unet(mode, cross_attention_dim=text[1], **keywords)
        clean, noise = torch.randn(2, *shape)
        context, timesteps = torch.randn(shape[0], *text), torch.randint(1000, shape[:1])
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-5, fused=True)

    def step() -> None:
        with autocast(device, autocast_dtype(device)):
            loss = Process().loss(lambda x, t: unet(x, t, context).sample, clean, noise, timesteps)
        loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = resolve_device(parser.parse_args().device)
    print(hardware(device))
    rows = []
    for recipe in RECIPES if device.type == "cuda" else ["fashion_mnist"]:
        steps = {mode: training_step(recipe, mode, device) for mode in ("float", "ternary")}
        full, ternary = interleaved(steps, rounds=30, warm_up=3).values()
        rows.append([recipe, f"{full * 1e3:.1f}", f"{ternary * 1e3:.1f}", f"{ternary / full:.3f}"])
    print_table(["recipe", "float, ms", "ternary, ms", "ratio"], rows)


if __name__ == "__main__":
    main()
