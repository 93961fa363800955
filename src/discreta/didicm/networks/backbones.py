"""From the `model` section of a config to a network: a backbone, conditioned or not."""

import difflib
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from discreta.didicm.config import CUSTOM, CUSTOM_BACKBONE, ModelSection
from discreta.didicm.networks.conditioning import (
    BayesHead,
    ConditionedHead,
    ConditionedStages,
    WholeNetwork,
)
from discreta.didicm.networks.didirn import STAGES, DiDiRN, Trunk, stride_by_slicing
from discreta.didicm.networks.dinov2 import Dinov2
from discreta.didicm.networks.transformers_trunk import (
    Architecture,
    input_settings,
    is_transformers,
    transformers_trunk,
)
from discreta.didicm.networks.trial import check, freeze_unused, measured_width
from discreta.errors import DiscretaError
from discreta.hub import explanation
from discreta.training.contents import identity_of

OWN = {CUSTOM: "network", CUSTOM_BACKBONE: "backbone"}
"""The values of `model.backbone` for a user's module, with the argument that it comes in."""
_DEPTHS = {f"didirn{depth}": depth for depth in STAGES}


class StockInput(NamedTuple):
    """The images that a library's backbone was made for."""

    side: int
    mean: Any
    std: Any
    any_shape: bool = False
    """Whether they need not be square."""


class OwnTrunk(nn.Module):
    def __init__(self, module: nn.Module, image_size: int) -> None:
        super().__init__()
        self.module = module.cpu()
        self.identity = identity_of(module)
        """Beside the weights, this tells the feature cache one backbone from another."""
        self.num_features = measured_width(self, CUSTOM_BACKBONE, image_size, count=2)

    def forward(self, images: Tensor) -> Tensor:
        features = self.module(images.contiguous())  # `view` refuses batches with channels last
        is_squeezed = isinstance(features, Tensor) and features.ndim == 1 and images.shape[0] == 1
        return features[None] if is_squeezed else features


def build_network(
    model: ModelSection,
    num_classes: int,
    image_size: int,
    custom: nn.Module | None = None,
    architecture: Architecture | None = None,
) -> nn.Module:
    """Return a `ScoreNetwork`, or for cross-entropy a module from images to logits.

    `custom` is the user's network or backbone, whichever `model.backbone` names.
    """
    network = _build(model, num_classes, image_size, custom, architecture)
    if model.dropout and not isinstance(getattr(network, "dropout", None), nn.Dropout):
        raise DiscretaError("model.dropout needs DiDiCM's head, or cross-entropy on a DiDiRN")
    if custom is None:  # a user's network may `view` its activations
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        stride_by_slicing(network)
    return network


def try_out(network: nn.Module, model: ModelSection, image_size: int, is_new: bool = True) -> None:
    """Check a library's backbone before the long work, and freeze its unused parameters.

    A run that is not new goes on as it began, whatever the check would say.
    """
    is_ours = isinstance(getattr(network, "trunk", None), Dinov2) or model.backbone in _DEPTHS
    if is_ours or model.backbone == CUSTOM:
        return
    if is_new:
        check(network, model.backbone, image_size)
    if not model.frozen and model.backbone not in OWN:
        freeze_unused(network, model.backbone, image_size)


def _build(
    model: ModelSection,
    num_classes: int,
    image_size: int,
    custom: nn.Module | None,
    architecture: Architecture | None,
) -> nn.Module:
    bayes = model.conditioning == "bayes"
    plain = model.objective == "cross_entropy" and not bayes
    head = _plain if plain else BayesHead if bayes else ConditionedHead
    throughout = not plain and model.conditioning == "all"
    if (model.backbone in OWN) != (custom is not None):
        raise DiscretaError(
            f"the backbone is '{model.backbone}', yours: pass {OWN[model.backbone]}=... in Python"
            if custom is None
            else f"the backbone is '{model.backbone}', so pass no network or backbone of your own"
        )
    if custom is not None and model.backbone == CUSTOM_BACKBONE:
        if throughout:
            raise DiscretaError(
                "your backbone sees no label; use model.conditioning=head, or pass a whole network="
            )
        own = OwnTrunk(custom, image_size)
        return head(own, own.num_features, num_classes)
    if custom is not None:
        if bayes:
            raise DiscretaError(
                "your own network cannot be frozen, or have the bayes head; a backbone= can"
            )
        return custom if plain else WholeNetwork(custom)
    if depth := _DEPTHS.get(model.backbone):
        if model.pretrained:
            raise DiscretaError(
                f"model.pretrained: {model.backbone} has no pretrained weights; "
                "choose a timm backbone, such as resnet18.a1_in1k"
            )
        width = model.width or (32 if depth == 8 else 64)
        if throughout:
            return DiDiRN(depth, num_classes, width)
        trunk = Trunk(depth, width)
        return head(trunk, trunk.num_features, num_classes)
    if is_transformers(model.backbone):
        if throughout:
            raise DiscretaError(f"{model.backbone} lists no stages; use model.conditioning=head")
        theirs = transformers_trunk(model, image_size, architecture)
        return head(theirs, theirs.num_features, num_classes)
    stock = _timm_model(model, num_classes if plain else 0, image_size)
    if plain:
        return stock
    if model.conditioning == "all" and not isinstance(getattr(stock, "feature_info", 0), list):
        raise DiscretaError(f"{model.backbone} lists no stages; use model.conditioning=head")
    conditioned = ConditionedStages if model.conditioning == "all" else head
    return conditioned(stock, stock.head_hidden_size, num_classes)


def _plain(trunk: nn.Module, width: int, num_classes: int) -> nn.Module:
    fc = nn.Linear(width, num_classes)
    return nn.Sequential(OrderedDict(trunk=trunk, dropout=nn.Dropout(0), fc=fc))


def architecture_of(network: nn.Module) -> Architecture | None:
    """Return what `build_network` needs to build a transformers backbone without the hub."""
    return getattr(getattr(network, "trunk", None), "architecture", None)


def stock_input(backbone: str) -> StockInput | None:
    """Return the input of a timm or transformers backbone, or None for ours."""
    if backbone in _DEPTHS or backbone in OWN:
        return None
    if is_transformers(backbone):
        return StockInput(*input_settings(backbone))
    settings = _timm_settings(backbone)
    return StockInput(settings.input_size[-1], settings.mean, settings.std)


def _timm_settings(backbone: str) -> Any:
    import timm  # takes seconds

    name = backbone.removeprefix("timm/")
    try:
        settings = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # an unknown tag
        settings = None
    if settings is None:
        names = [*_DEPTHS, *timm.list_models(), *timm.list_pretrained()]
        raise DiscretaError(
            f"model.backbone '{backbone}' is neither a DiDiRN nor a timm model, nor of the form "
            f"owner/name; did you mean '{difflib.get_close_matches(name, names, 1, 0)[0]}'?"
        )
    return settings


def _timm_model(model: ModelSection, num_classes: int, image_size: int) -> Any:
    import timm

    size = {"img_size": image_size} if _timm_settings(model.backbone).fixed_input_size else {}
    name = model.backbone.removeprefix("timm/")
    try:
        return timm.create_model(name, model.pretrained, num_classes=num_classes, **size)
    except Exception as error:  # the hub's client raises errors of many families
        advice = (
            ". To download its weights, check the network, or copy them to the Hugging Face "
            "cache and set HF_HUB_OFFLINE=1"
        )
        raise DiscretaError(
            f"cannot load model.backbone '{model.backbone}': {explanation(error)}"
            + (advice if model.pretrained else "")
        ) from error
