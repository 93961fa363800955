"""A ternary training step against a full-precision one: forward, backward, clipping and AdamW."""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from harness import hardware, interleaved, print_table
from torch.utils._python_dispatch import TorchDispatchMode

from discreta import aquarius
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.lowbit.layers import quantized_ahead
from discreta.devices import autocast, autocast_dtype, resolve_device

SMALL = {"block_out_channels": (64, 128), "layers_per_block": 1, "attention_head_dim": 4}
# Each recipe's UNet, latents and text.
RECIPES: dict[str, tuple[dict[str, Any], tuple[int, ...], tuple[int, int]]] = {
    "fashion_mnist": ({**SMALL, "in_channels": 48, "out_channels": 48}, (32, 48, 7, 7), (12, 384)),
    "coco": ({}, (15, 4, 64, 64), (32, 1024)),
}
KINDS = {
    "float": ("float", False),
    "ternary, layer by layer": ("ternary", False),
    "ternary": ("ternary", True),
}


def training_step(
    recipe: str, mode: str, is_batched: bool, device: torch.device
) -> Callable[[], None]:
    keywords, shape, text = RECIPES[recipe]
    with device:
        unet = aquarius.build_unet(mode, cross_attention_dim=text[1], **keywords)
        clean, noise = torch.randn(2, *shape)
        context, timesteps = torch.randn(shape[0], *text), torch.randint(1000, shape[:1])
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-5, fused=True)

    def step() -> None:
        dtype = autocast_dtype(device)
        with quantized_ahead(unet, dtype) if is_batched else nullcontext():
            with autocast(device, dtype):
                loss = Process().loss(
                    lambda x, t: unet(x, t, context).sample, clean, noise, timesteps
                )
            loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


class Operations(TorchDispatchMode):
    """Counts the operations that are no views. On a GPU, each is a launch."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or func is torch.ops.aten._unsafe_view.default)
        return func(*args, **(kwargs or {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = resolve_device(parser.parse_args().device)
    print(hardware(device))
    rows = []
    for recipe in RECIPES if device.type == "cuda" else ["fashion_mnist"]:
        steps = {name: training_step(recipe, *kind, device) for name, kind in KINDS.items()}
        times = interleaved(steps, rounds=15, warm_up=2)
        for name, time in times.items():
            with Operations() as operations:
                steps[name]()
            rows.append(
                [
                    recipe,
                    name,
                    operations.count,
                    f"{time * 1e3:.1f}",
                    f"{time / times['float']:.2f}",
                ]
            )
    print_table(["recipe", "", "operations", "ms", "ratio"], rows)


if __name__ == "__main__":
    main()
