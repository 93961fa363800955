"""`native` against `dense` on small networks, around the size where `auto` changes its choice."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import hardware, interleaved, print_table

from discreta import aquarius
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.layers import low_bit_layers
from discreta.aquarius.networks.dit import DIT

CHANNELS, TEXT_WIDTH, WORDS = 12, 64, 16
SHAPES = [(1, 8), (1, 16), (16, 8)]  # the batch, and the side of the network's input


def networks() -> Iterator[tuple[str, Any]]:
    for widths in [(32, 32), (64, 64), (64, 128), (128, 256)]:
        ends = {"in_channels": CHANNELS, "out_channels": CHANNELS}
        keywords = {"cross_attention_dim": TEXT_WIDTH, "layers_per_block": 1, **ends}
        yield f"UNet {widths}", aquarius.build_unet(block_out_channels=widths, **keywords)
    for width in (64, 128, 192, 256):
        keywords = {"channels": CHANNELS, "text_width": TEXT_WIDTH, "depth": 3, "heads": 4}
        yield f"DiT {width}", Blueprint(DIT, {"width": width, **keywords}, "ternary", 128).build()


def compared(name: str, network: Any, rounds: int) -> list[str]:
    sizes = [layer.weight.numel() for layer in low_bit_layers(network).values()]
    with tempfile.TemporaryDirectory() as scratch:
        aquarius.save_packed(network, path := Path(scratch, "model"))
        models = {key: aquarius.load_packed(path, key) for key in ("dense", "native")}
        choice = aquarius.load_packed(path).backend
    steps = {}
    for batch, side in SHAPES:
        x = torch.randn(batch, CHANNELS, side, side)
        inputs = x, torch.full([batch], 500), torch.randn(batch, WORDS, TEXT_WIDTH)
        steps |= {f"{key} {batch, side}": partial(model, *inputs) for key, model in models.items()}
    times = interleaved(steps, rounds)
    speed_ups = (times[f"dense {shape}"] / times[f"native {shape}"] for shape in SHAPES)
    return [name, f"{sum(sizes) // len(sizes):,}", choice, *(f"{x:.2f}" for x in speed_ups)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print(hardware(torch.device("cpu")))
    shapes = (f"{batch} of {side} x {side}" for batch, side in SHAPES)
    rows = [compared(name, network, rounds) for name, network in networks()]
    print_table(["", "weights in a layer", "auto takes", *shapes], rows)


if __name__ == "__main__":
    main()
