"""How a file says what model it holds. It can name diffusers' model classes, and no other code."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
from torch import nn
from torch.utils._pytree import tree_leaves

from discreta.aquarius.lowbit.blueprint import Blueprint, Family
from discreta.aquarius.lowbit.layers import Layer
from discreta.aquarius.lowbit.selection import opened
from discreta.aquarius.networks.families import OWN
from discreta.aquarius.networks.unet import UNET, family_of
from discreta.console import warn
from discreta.errors import DiscretaError, first_line

_MAX_NUMBER = 2**24


def family_named(name: str | None, config: Mapping[str, Any]) -> Family:
    """Return the family of the class of this name. A file of Aquarius's UNet names none."""
    if name is None:
        return family_of(config)
    for family in OWN:
        if family.header.get("class") == name:
            return family
    found = _diffusers_model(name)
    if found is None:
        raise DiscretaError(f"{name!r} is no model class of diffusers {diffusers.__version__}")
    roles = (UNET.full_precision, UNET.compactable) if "UNet" in name else ()
    return replace(Family(found, _check_numbers, *roles), is_foreign=True, header={"class": name})


def with_class(unnamed: Blueprint, model: Any) -> Blueprint:
    """Return the blueprint of `model` with its class and config, if those build it again."""
    name = type(model).__name__
    is_unet = isinstance(model, diffusers.UNet2DConditionModel)
    is_own = is_unet or any(type(model) is family.model_class for family in OWN)
    if not is_own and _diffusers_model(name) is not type(model):
        return unnamed
    try:
        family = family_named(None if is_unet else name, model.config)
        config = json.loads(model.to_json_string())
        named = replace(unnamed, family=family, config=keywords(config, family))
        skeleton = named.skeleton()
        with opened(skeleton), opened(model):
            if _outline(skeleton) != _outline(model):
                raise DiscretaError("it was changed after it was built")
    except (DiscretaError, TypeError, ValueError, RuntimeError) as error:
        warn(
            f"this {name} cannot be built from its config ({first_line(error)}), "
            "so its file opens only with load_packed(path, into=module)"
        )
        return unnamed
    usual = replace(named, layers=None)
    return usual if is_own and {*usual.low_bit(skeleton)} == {*(named.layers or ())} else named


def _diffusers_model(name: str) -> type | None:
    found = getattr(diffusers, name, None) if name[:1].isupper() else None
    is_model = isinstance(found, type) and issubclass(found, diffusers.ModelMixin)
    return found if is_model and issubclass(found, diffusers.ConfigMixin) else None  # type: ignore[arg-type]


def keywords(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Return a model's config, less the keys that a checkpoint had and the class lacks."""
    taken = inspect.signature(family.model_class.__init__).parameters  # type: ignore[misc]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in taken.values())
    return {k: v for k, v in config.items() if not k.startswith("_") and (takes_all or k in taken)}


def _outline(model: nn.Module) -> dict[str, object]:
    modules = list(model.named_modules())[1:]
    kinds: dict[str, object] = {n: type(m) for n, m in modules if not isinstance(m, Layer)}
    return kinds | {key: tensor.shape for key, tensor in model.state_dict().items()}


def _check_numbers(config: Mapping[str, Any]) -> None:
    numbers = [value for value in tree_leaves(dict(config)) if isinstance(value, int)]
    if any(abs(number) > _MAX_NUMBER for number in numbers):
        raise DiscretaError(f"the model is beyond the limit of {_MAX_NUMBER:,} for any size")
