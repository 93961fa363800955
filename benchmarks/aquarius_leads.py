"""Ways to make DINOv2 ternary, at equal CPU time: the cosine of its features to the original's.

apt-get install tuxpaint-stamps-default
"""

import argparse
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from harness import hardware, print_table
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.transforms import v2
from transformers import AutoModel

from discreta import aquarius
from discreta.aquarius.lowbit.calibration import round_in_order
from discreta.aquarius.lowbit.calls import Call
from discreta.aquarius.lowbit.fitting import rounded
from discreta.aquarius.lowbit.layers import learn_scales, weight_layers
from discreta.aquarius.lowbit.sensitivity import scan
from discreta.training.config import OptimizerSection
from discreta.training.optimizers import WarmupCosine, build_optimizer

SIDE = 112
TEST, VALIDATION = slice(96), slice(96, 160)
SKIP = ["embeddings"]
BATCH = 16
MOST_EXAMPLES = 3072  # which take about 20 minutes
SHARE_FOR_SCALES = 0.25
VARIED = v2.Compose(
    [
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(25, (0.1, 0.1), (0.8, 1.3), interpolation=Image.BILINEAR, fill=255),
        v2.RandomApply([v2.ColorJitter(0, 0.2, 0.4, 0.2)]),
    ]
)
NORMALIZED = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


class Features(nn.Module):
    """DINOv2's tokens. The class token comes first, and counts as much as all the patches."""

    def __init__(self) -> None:
        super().__init__()
        self.net = AutoModel.from_pretrained("facebook/dinov2-small")

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.net(NORMALIZED(images / 255)).last_hidden_state
        return torch.cat([tokens[:, :1], tokens[:, 1:] / (tokens.shape[1] - 1) ** 0.5], 1)


def photos() -> Tensor:
    """Return Tux Paint's stamps on white, but for cartoons, mirrored copies, letters and digits."""
    left_out = ("cartoon", "_mirror", "symbols/alph", "symbols/math")
    paths = sorted(Path("/usr/share/tuxpaint/stamps").rglob("*.png"))
    paths = [path for path in paths if not any(word in str(path) for word in left_out)]
    found = []
    for index in np.random.default_rng(0).permutation(len(paths)):
        image = Image.open(paths[index]).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        found.append(v2.functional.pil_to_tensor(ImageOps.pad(image, (SIDE, SIDE), color="white")))
    return torch.stack(found)


def batches(pool: Tensor) -> Iterator[Tensor]:
    """Yield the photos as they are, and then for ever with random changes."""
    torch.manual_seed(0)
    changed = (VARIED(pool[i]) for _ in itertools.count() for i in torch.randperm(len(pool)))
    images = itertools.chain(pool, changed)
    while True:
        yield torch.stack(list(itertools.islice(images, BATCH)))


def linears(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in weight_layers(model).items() if isinstance(m, nn.Linear)}


@torch.no_grad()
def nearest(model: nn.Module) -> nn.Module:
    for layer in linears(model).values():
        layer.weight.copy_(rounded(layer.weight, "ternary", 128).dequantize())
    return model


def without_gradients(model: nn.Module, inputs: list[Tensor]) -> nn.Module:
    """Round as the product does, but with all of a layer's outputs and positions alike."""
    calls, layers = [Call((x,)) for x in inputs], linears(model)
    *_, found = scan(model, layers, calls)
    for name, each in found.items():
        found[name] = replace(each, outputs=0 * each.outputs, powers={})
    list(round_in_order(model, calls, found, layers, "ternary", 128))
    return model


def train(
    part: nn.Module, loss: Callable[[], Tensor], seconds: float, lr: float, with_codes: bool = True
) -> None:
    """Train with the optimizer of `convert`, on a schedule that ends with the CPU time."""
    for name, parameter in part.named_parameters():
        parameter.requires_grad_("embeddings" not in name and (with_codes or parameter.ndim == 1))
    settings = OptimizerSection(name="adamw", lr=lr, betas=(0.9, 0.99), weight_decay=0)
    optimizer = build_optimizer(part, settings)
    schedule = WarmupCosine.of(settings, 1000, 0)
    start = time.process_time()
    while (done := (time.process_time() - start) / seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = schedule(int(1000 * done))
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    part.requires_grad_(False)


def whole(
    model: nn.Module,
    teacher: nn.Module,
    data: Iterator[Tensor],
    seconds: float,
    lr: float,
    with_codes: bool = True,
) -> nn.Module:
    def loss() -> Tensor:
        images = next(data)
        return F.mse_loss(model(images), teacher(images), reduction="sum") / len(images)

    train(model, loss, seconds, lr, with_codes)
    return model


def scales_alone(
    model: nn.Module, teacher: nn.Module, data: Iterator[Tensor], seconds: float, lr: float
) -> nn.Module:
    """Keep the codes, and train the scales, the biases and the norms."""
    return whole(model, teacher, data, seconds, lr, with_codes=False)


def by_blocks(
    model: nn.Module, teacher: nn.Module, data: Iterator[Tensor], seconds: float, lr: float
) -> nn.Module:
    """Train each block, and then the scales alone, as EfficientQAT does (Chen et al., 2024)."""
    end = time.process_time() + seconds
    images = NORMALIZED(torch.cat(list(itertools.islice(data, int(seconds / 14) + 1))) / 255)
    wanted = teacher.net.embeddings(images).split(BATCH)
    inputs = model.net.embeddings(images).split(BATCH)
    blocks = list(zip(model.net.encoder.layer, teacher.net.encoder.layer, strict=True))
    for index, (block, original) in enumerate(blocks):
        wanted = [original(x) for x in wanted]
        pairs = itertools.cycle(zip(inputs, wanted, strict=True))

        def loss(block: nn.Module = block, pairs: Iterator = pairs) -> Tensor:
            x, y = next(pairs)
            errors = (block(x) - y) / y.std(2, keepdim=True)  # as the next norm sees them
            return errors[:, 0].square().mean() + errors[:, 1:].square().mean()

        left = end - SHARE_FOR_SCALES * seconds - time.process_time()
        train(block, loss, left / (len(blocks) - index), lr)
        inputs = [block(x) for x in inputs]
    return scales_alone(model, teacher, data, end - time.process_time(), lr)


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    teacher, pool = Features().eval().requires_grad_(False), photos()
    held_out, pool = pool[: VALIDATION.stop], pool[VALIDATION.stop :]
    wanted = teacher(held_out)

    def some(count: int) -> list[Tensor]:
        return list(itertools.islice(batches(pool), count // BATCH))

    def calibrated(count: int) -> nn.Module:
        return aquarius.make_lowbit(copy.deepcopy(teacher), skip=SKIP, calibration=some(count))

    def row(name: str, start: float, model: Callable[[Tensor], Tensor]) -> list[str]:
        minutes = (time.process_time() - start) / 60
        cosines = F.cosine_similarity(model(held_out), wanted, dim=2)
        parts = cosines[VALIDATION, 0], cosines[TEST, 0], cosines[TEST, 1:]
        cells = [name, f"{minutes:.1f}", *(f"{part.mean():.3f}" for part in parts)]
        print(*cells, time.strftime("%X"), sep="  ", flush=True)
        return cells

    now = time.process_time
    if "plain" in options.ways:
        yield row("The mean of the features", now(), lambda _: teacher(pool[:128]).mean(0)[None])
        yield row("The nearest codes", now(), nearest(copy.deepcopy(teacher)))
    if "gradients" in options.ways:
        yield row("128, no gradients", now(), without_gradients(copy.deepcopy(teacher), some(128)))
        yield row("Calibration on 128", now(), calibrated(128))
    if "more" in options.ways:
        yield row(f"Calibration on {MOST_EXAMPLES}", now(), calibrated(MOST_EXAMPLES))
    if trainings := [w for w in (whole, by_blocks, scales_alone) if w.__name__ in options.ways]:
        start = now()
        first = calibrated(options.first)
        learn_scales(first)
        first.requires_grad_(False)
        spent = now() - start
        yield row(f"Calibration on {options.first}", start, first)
        for way, lr in itertools.product(trainings, options.lr):
            start = now() - spent
            seconds = 60 * options.minutes - spent
            model = way(copy.deepcopy(first), teacher, batches(pool), seconds, lr)
            yield row(f"... and training, {way.__name__}, at {lr:g}", start, model)


def main() -> None:
    ways = ["plain", "gradients", "more", "whole", "by_blocks", "scales_alone"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--minutes", type=float, default=20, help="of CPU time, with training")
    parser.add_argument("--first", type=int, default=1024, help="photos to calibrate, then train")
    parser.add_argument("--lr", type=float, nargs="+", default=[6e-4, 4e-5])
    options = parser.parse_args()
    print(hardware(torch.device("cpu")))
    header = ["", "CPU minutes", "class token, validation", "class token, test", "patches, test"]
    print_table(header, list(rows(options)))


if __name__ == "__main__":
    main()
