"""The GPU memory that each recipe needs for a training step, counted without a GPU.

The network runs on fake CUDA tensors, which have shapes and types but no data, under CUDA's own
autocast rules. Every tensor that autograd saves for the backward pass is counted once.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from diffusers import UNet2DConditionModel
from harness import print_table
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from discreta import aquarius, didicm
from discreta.aquarius.encoders.text import USUAL_TOKENS
from discreta.didicm.networks.backbones import build_network

GIB = 2**30
# Each recipe's GPUs and the memory of one in GB, as its comment names them.
HARDWARE = {
    "imagenet_strong": (8, 80),
    "imagenet_weak": (8, 40),
    "coco": (1, 32),
    "folder": (1, 8),
    "convert_sd15": (1, 40),
}
TEXT_WIDTHS = {"Qwen/Qwen3.5-0.8B": 1024, "sentence-transformers/all-MiniLM-L6-v2": 384}
VAE_FACTOR = 8
# An allowance, for what is not counted: the backward pass's temporaries, fragments, the context.
MARGIN, CONTEXT = 1.15, 1.5 * GIB

Step = tuple[nn.Module, int, Callable[[], object]]


def didicm_step(config: didicm.Config, gpus: int) -> Step:
    batch, side = (
        config.train.batch_size // gpus // config.train.accumulation,
        config.data.image_size,
    )
    network = build_network(config.model, 1000, side)
    inputs = torch.empty(batch, 3, side, side), torch.zeros(batch).long(), torch.ones(batch)
    return network, batch, lambda: network(*inputs)


def aquarius_step(config: aquarius.Config, gpus: int) -> Step:
    """Return the step of the largest bucket, a square."""
    train, model, width = config.train, config.model, TEXT_WIDTHS[config.text.encoder]
    side = config.data.image_size // VAE_FACTOR
    whole = min(train.batch_size, (train.latent_pixels or 2**62) // side**2)
    batch = -(-whole // (gpus * train.accumulation))
    unet = aquarius.build_unet(
        model.mode,
        block_out_channels=model.channels,
        layers_per_block=model.layers_per_block,
        attention_head_dim=model.heads,
        cross_attention_dim=width,
    )
    context = torch.empty(batch, config.text.max_tokens or USUAL_TOKENS, width)
    return unet, batch, lambda: unet(torch.empty(batch, 4, side, side), torch.ones(batch), context)


def stable_diffusion_step(config: aquarius.Config, gpus: int) -> Step:
    """The teacher's pass saves nothing."""
    batch = config.train.batch_size // gpus // config.train.accumulation
    unet = UNet2DConditionModel(cross_attention_dim=768)
    aquarius.make_lowbit(unet, skip=["conv_in", "conv_out", "time_emb*"])
    inputs = torch.empty(batch, 4, 64, 64), torch.ones(batch), torch.empty(batch, 77, 768)
    return unet, batch, lambda: unet(*inputs)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, **_: object) -> Tensor:
    """The kernel that a GPU would use; torch asks the real device which one that is."""
    inputs = (tensor.bfloat16() for tensor in (query, key, value))
    return torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, None, True)[0]


@contextmanager
def fake_cuda() -> Iterator[None]:
    attention = mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention)
    # Fake parameters cannot be moved, and their memory format does not change their size.
    staying = mock.patch.object(nn.Module, "to", lambda module, *_, **__: module)
    with FakeTensorMode(), torch.device("cuda"), attention, staying:
        before = torch.get_autocast_dtype("cuda")
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` declines without a GPU
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)
            torch.clear_autocast_cache()


def estimate(recipe: str, overrides: list[str]) -> tuple[int, float, float, float]:
    """Return a pass's batch, and the GiB of activations, of weights and state, and in all."""
    package, step = (didicm, didicm_step) if "imagenet" in recipe else (aquarius, aquarius_step)
    step = stable_diffusion_step if recipe == "convert_sd15" else step
    config, saved = package.Config.load(recipe, overrides), {}

    def count(tensor: Tensor) -> Tensor:
        saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with fake_cuda():
        network, batch, forward = step(config, HARDWARE[recipe][0])
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            forward()
    weights = {id(p.untyped_storage()): p.nbytes for p in network.parameters()}
    activations = sum(storage.nbytes() for key, storage in saved.items() if key not in weights)
    copies = 5 if config.train.ema_decay else 4  # weights, gradients, two moments, the average
    # Muon has one moment less, and a conversion holds its teacher in 16 bits and its own weights
    # once more, quantized.
    copies += 1.5 * (recipe == "convert_sd15") - (config.optimizer.name == "muon")
    state = copies * sum(weights.values())
    return batch, activations / GIB, state / GIB, (MARGIN * (activations + state) + CONTEXT) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--recipes", nargs="+", default=list(HARDWARE), choices=list(HARDWARE))
    arguments, rows = parser.parse_args(), []
    for recipe in arguments.recipes:
        (gpus, size), (batch, *parts) = HARDWARE[recipe], estimate(recipe, arguments.overrides)
        rows.append([f"`{recipe}`", f"{gpus} x {size} GB", batch, *(f"{p:.1f}" for p in parts)])
    header = ["Recipe", "GPUs", "Batch a GPU", "Activations, GiB", "Weights and state, GiB"]
    print_table([*header, "With the allowance, GiB"], rows)


if __name__ == "__main__":
    main()
