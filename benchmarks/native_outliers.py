"""What rounding the activations costs two trained transformers, whose weights stay as they are.

The input of every Linear goes through a native layer whose weight is the identity, so it is the
kernel itself that rounds. A cell is the relative L2 error of the last hidden state.
"""

import copy
from collections.abc import Callable, Iterator
from functools import cache

import torch
from harness import hardware, print_table
from sklearn import datasets
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, DynamicCache

from discreta.aquarius.lowbit.backends import native
from discreta.aquarius.lowbit.quantizer import Quantized

VISION, LANGUAGE = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGENET_MEAN, IMAGENET_SPREAD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
Run = Callable[[nn.Module], Tensor]


@cache
def identity(width: int) -> nn.Module:
    weight = Quantized(torch.eye(width, dtype=torch.int8), torch.ones(width).half(), width)
    return native.build(nn.Linear(width, width, bias=False), weight, torch.float32)


def by_the_kernel(x: Tensor) -> Tensor:
    return identity(x.shape[-1])(x)


def with_none_aside(x: Tensor) -> Tensor:
    low = x.amin(-1, keepdim=True).clamp_max(0)
    step = (x.amax(-1, keepdim=True).clamp_min(0) - low) / 255
    zero = (-low / step).round()
    return ((x / step + zero).round().clamp(0, 255) - zero) * step


def with_rounding(model: nn.Module, rounding: Callable[[Tensor], Tensor]) -> nn.Module:
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: rounding(inputs[0]))
    return model


def photos() -> Tensor:
    """Return the left and right squares of scikit-learn's two photos, at 224 px."""
    whole = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images])
    whole = (whole / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_SPREAD)
    side = whole.shape[1]
    squares = torch.cat([whole[:, :, :side], whole[:, :, -side:]]).movedim(-1, 1)
    return nn.functional.interpolate(squares, 224, mode="bicubic", antialias=True)


def texts() -> Tensor:
    """Return the last 128 tokens of the prose that describes two of scikit-learn's data sets."""
    pages = datasets.load_digits().DESCR, datasets.load_breast_cancer().DESCR
    prose = [" ".join(page.partition(".. dropdown::")[0].split()) for page in pages]
    tokens = AutoTokenizer.from_pretrained(LANGUAGE)(prose).input_ids
    return torch.tensor([row[-128:] for row in tokens])


def token_by_token(model: nn.Module, tokens: Tensor) -> Tensor:
    memory = DynamicCache()  # which goes by its place, because transformers has renamed it
    steps = (model(token, None, None, memory, use_cache=True) for token in tokens.split(1, 1))
    return torch.cat([step.last_hidden_state for step in steps], 1)


def rows(name: str, runs: dict[str, Run]) -> Iterator[list[str]]:
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    variants = [with_rounding(model, rounding) for rounding in (by_the_kernel, with_none_aside)]
    for what, run in runs.items():
        expected = run(model)
        errors = ((run(variant) - expected).norm() / expected.norm() for variant in variants)
        yield [f"{name}, {what}", *(f"{error:.2%}" for error in errors)]


@torch.no_grad()
def main() -> None:
    print(f"{hardware(torch.device('cpu'))}; the {native.library.load().path} path")
    pixels, tokens = photos(), texts()
    seeing: dict[str, Run] = {
        "four crops of two photos": lambda model: model(pixels).last_hidden_state
    }
    reading: dict[str, Run] = {
        "two texts of 128 tokens": lambda model: model(tokens).last_hidden_state,
        "32 tokens one at a time": lambda model: token_by_token(model, tokens[:, :32]),
    }
    header = ["", "native", "with no channel set aside"]
    print_table(header, [*rows(VISION, seeing), *rows(LANGUAGE, reading)])


if __name__ == "__main__":
    main()
