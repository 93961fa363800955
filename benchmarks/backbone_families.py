"""Try a small random model of each family in timm and transformers as DiDiCM's backbone.

Each must give its library's own features, or be refused before any training. Name some families
to try those alone.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

from discreta import DiscretaError, didicm
from discreta.didicm.networks.backbones import build_network, try_out

CLASSES = ["a", "b", "c"]
SIDE = 64
_SIZE_WORDS = r"""test_ zepto atto femto pico nano xxs xxt tiny _xs _t\b _ti mini lite b0 [a-z]0$
_0\d \D18 small _s\b [a-z]1$ 50 base"""
_SMALLER = {"num_hidden_layers": 1, "intermediate_size": 32, "encoder_layers": 1}
_SMALLER |= {"decoder_layers": 1, "vocab_size": 64, "image_size": SIDE}
_OWN_SIZES: dict[str, dict[str, Any]] = {
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 0.1, "hidden_dim": 1280},
    "donut-swin": {"window_size": 2},
    "swin": {"window_size": 2},
    "levit": {"image_size": 224},
    "hiera": {"image_size": [SIDE, SIDE]},
}
_MOST_WEIGHTS = 120_000_000


class NoSmallModelError(Exception):
    """This script cannot make a small model of the family, so it goes untried."""


def smallest_of(family: str) -> str:
    """Return the timm model whose name suggests the least size."""

    def rank(name: str) -> tuple[int, int]:
        words = [*_SIZE_WORDS.split(), ""]
        return next(i for i, word in enumerate(words) if re.search(word, name)), len(name)

    return min(timm.list_models(module=family), key=rank)


def tried(side: int, **model: Any) -> didicm.Classifier:
    config = didicm.Config(model=model, data={"image_size": side})
    network = build_network(config.model, len(CLASSES), side)
    try_out(network, config.model, side)
    return didicm.Classifier(network.eval(), CLASSES, config)


def assert_trains(network: nn.Module, images: Tensor) -> None:
    """Assert that a step leaves no gradient missing, as several ranks need."""
    network.train()(images, torch.arange(2), torch.ones(2)).sum().backward()
    assert all(p.grad is not None for p in network.parameters() if p.requires_grad)


def try_timm(name: str, conditioning: str) -> None:
    settings = timm.get_pretrained_cfg(name)
    is_fixed = settings.fixed_input_size or settings.min_input_size
    side = settings.input_size[-1] if is_fixed else 128
    network: Any = tried(side, backbone=name, conditioning=conditioning).network
    images = torch.randn(1, 3, side, side).expand(2, -1, -1, -1)
    seen: list[Tensor] = []
    network.fc.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        own = network.trunk.forward_head(
            network.trunk.forward_features(images[:1]), pre_logits=True
        )
        network(images[:1], torch.zeros(1, dtype=torch.long), torch.ones(1))
        torch.testing.assert_close(seen[0], own)
        if conditioning == "all":
            for shift in network.shifts:
                shift.weight.normal_()
            network(images, torch.arange(2), torch.ones(2))
            assert not torch.equal(*seen[1]), "the label has no effect"


def small_config(family: str, **sizes: Any) -> Any:
    def shrunk(config: Any) -> dict[str, Any]:
        values = config.to_dict()
        changes = {k: v for k, v in _SMALLER.items() if isinstance(values.get(k), int)}
        if isinstance(values.get("depths"), list | tuple):
            changes["depths"] = [1] * len(values["depths"])
        parts = [name for name in ("vision_config", "text_config") if values.get(name)]
        return changes | {name: shrunk(getattr(config, name)) for name in parts}

    changes = shrunk(transformers.AutoConfig.for_model(family)) | _OWN_SIZES.get(family, {})
    return transformers.AutoConfig.for_model(
        family, **changes | sizes, num_labels=7, architectures=[]
    )


def own_features(model: Any, images: Tensor) -> Tensor:
    """Return what the model's last layer gets, or else its pooled output."""
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
        return model(images).last_hidden_state[:, 0]
    if model.config.model_type == "levit":  # its last layer begins with a batch norm
        return model.base_model(images).pooler_output
    seen = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.out_features == 7:
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    output = getattr(model, "vision_model", model)(pixel_values=images)
    return seen[0] if seen else output.pooler_output.flatten(1)


def try_transformers(family: str, **sizes: Any) -> None:
    try:
        config = small_config(family, **sizes)
        classifies = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        is_plain = classifies and not hasattr(config, "vision_config")
        loader = (
            transformers.AutoModelForImageClassification if is_plain else transformers.AutoModel
        )
        with torch.device("meta"):
            if (count := loader.from_config(config).num_parameters()) > _MOST_WEIGHTS:
                raise ValueError(f"it has {count:,} weights")
        model = loader.from_config(config).eval()
    except Exception as error:
        raise NoSmallModelError(str(error).strip()) from error
    for parameter in model.parameters():  # norms and registers begin as if they were not there
        if parameter.numel() < 10_000:
            parameter.data += 0.1 * torch.randn_like(parameter)
    side = 224 if family == "levit" else sizes.get("image_size", SIDE)
    images = torch.randn(2, 3, side, side)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(Path(folder, "theirs"))
        classifier = tried(side, backbone=f"{folder}/theirs", pretrained=True)
        classifier.save(Path(folder, "ours"))
        try:
            stored: Any = didicm.Classifier.load(Path(folder, "ours"), "cpu").network
        except DiscretaError as error:
            raise AssertionError(f"it is refused too late: {error}") from error
        with torch.no_grad():
            expected = own_features(model, images)
            torch.testing.assert_close(stored.encode(images), expected, rtol=1e-3, atol=1e-4)
    assert_trains(classifier.network, images)


def outcome(attempt: Callable[[], None]) -> tuple[str, str]:
    """Return a verdict and its reason, from a process of its own, which a kernel may crash."""
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        try:
            return process.submit(_outcome, attempt).result()
        except BrokenProcessPool:
            return "WRONG", "the process crashed"


def _outcome(attempt: Callable[[], None]) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        attempt()
    except DiscretaError as error:
        return "refused", str(error)
    except NoSmallModelError as error:
        return "no small model", str(error)
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"
    return "right", ""


def timm_rows(families: list[str]) -> Iterator[tuple[str, str, str]]:
    for family in families or timm.list_modules():
        name = smallest_of(family)
        verdict, reason = outcome(partial(try_timm, name, "all"))
        if verdict == "refused":  # otherwise the head's features are the same ones
            verdict, of_head = outcome(partial(try_timm, name, "head"))
            verdict = "right, with a head alone" if verdict == "right" else verdict
            reason = of_head or reason
        yield f"{family} ({name})", verdict, reason


def transformers_rows(families: list[str]) -> Iterator[tuple[str, str, str]]:
    auto = transformers.models.auto.modeling_auto
    every = {
        *auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
    }
    for family in families or sorted(every):
        yield family, *outcome(partial(try_transformers, family))


def main() -> None:
    rows = {"timm": timm_rows, "transformers": transformers_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=rows)
    parser.add_argument("families", nargs="*")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts: Counter[str] = Counter()
    for family, verdict, reason in rows[arguments.library](arguments.families):
        verdicts[verdict] += 1
        print(f"{family}: {verdict}  {' '.join(reason.split())[:200]}", flush=True)
    print(dict(verdicts))
    sys.exit(bool(verdicts["WRONG"]))


if __name__ == "__main__":
    main()
