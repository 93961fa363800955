"""How a file says what model it holds. It can name diffusers' model classes, and no other code."""

import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import diffusers
from torch import nn

from discreta.aquarius.lowbit.blueprint import Blueprint, Family
from discreta.aquarius.lowbit.layers import Layer, low_bit_layers
from discreta.aquarius.networks.unet import PIXEL_UNET, UNET, describe, family_of
from discreta.console import warn
from discreta.errors import DiscretaError, first_line

OWN = (UNET, PIXEL_UNET)
_MAX_NUMBER = 2**24
_MAX_TABLE_VALUES = 2**28


def blueprint_header(blueprint: Blueprint) -> dict[str, Any]:
    """Return a blueprint as files and run records state it."""
    header = {"unet": blueprint.config, "mode": blueprint.mode, "group_size": blueprint.group_size}
    if blueprint.family.is_foreign:
        header["class"] = getattr(blueprint.family.model_class, "__name__", None)
    return header if blueprint.layers is None else header | {"layers": blueprint.layers}


def take_blueprint(header: dict[str, Any]) -> Blueprint:
    """Return the blueprint that `header` states, and remove its keys."""
    config, layers = header.pop("unet"), header.pop("layers", None)
    family = foreign_family(header.pop("class")) if "class" in header else family_of(config)
    return Blueprint(family, config, header.pop("mode"), header.pop("group_size"), layers)


def foreign_family(name: str | None) -> Family:
    """Return the family of the diffusers model of this name, or for None that of any module."""
    found = None if name is None else _diffusers_model(name)
    if name is not None and found is None:
        raise DiscretaError(f"{name!r} is no model class of diffusers {diffusers.__version__}")
    return replace(UNET, model_class=found, check_config=_check_numbers, is_foreign=True)


def blueprint_of(model: nn.Module) -> Blueprint:
    """Return the blueprint of any module that holds latent weights."""
    low_bit = low_bit_layers(model)
    kinds = {(layer.mode, layer.group_size) for layer in low_bit.values()} or {("float", 128)}
    if len(kinds) > 1:
        raise DiscretaError(f"a file has one mode and group size, and this has {sorted(kinds)}")
    layers = {name: list(layer.weight.shape) for name, layer in low_bit.items()}
    unnamed = Blueprint(foreign_family(None), {}, *kinds.pop(), layers or None)
    is_own = isinstance(model, diffusers.UNet2DConditionModel)
    if not is_own and _diffusers_model(type(model).__name__) is not type(model):
        return unnamed
    try:
        family = describe(model).family if is_own else foreign_family(type(model).__name__)
        named = replace(unnamed, family=family, config=_keywords(model, family))
        skeleton = named.skeleton()
        if _outline(skeleton) != _outline(model):
            raise DiscretaError("it was changed after it was built")
    except (DiscretaError, TypeError, ValueError, RuntimeError) as error:
        warn(
            f"this {type(model).__name__} cannot be built from its config ({first_line(error)}), "
            "so its file opens only with load_packed(path, into=module)"
        )
        return unnamed
    usual = replace(named, layers=None)
    return usual if is_own and usual.low_bit(skeleton).keys() == layers.keys() else named


def check_tables(skeleton: nn.Module) -> None:
    """Refuse a model whose buffers are vast. Those that it computes have no file to bound them."""
    if sum(buffer.numel() for buffer in skeleton.buffers()) > _MAX_TABLE_VALUES:
        raise DiscretaError(f"its buffers are beyond the limit of {_MAX_TABLE_VALUES:,} values")


def _diffusers_model(name: str) -> type | None:
    found = getattr(diffusers, name, None) if name[:1].isupper() else None
    is_model = isinstance(found, type) and issubclass(found, diffusers.ModelMixin)
    return found if is_model and issubclass(found, diffusers.ConfigMixin) else None  # type: ignore[arg-type]


def _keywords(model: Any, family: Family) -> dict[str, Any]:
    """Return the model's config, less the keys that a checkpoint had and the class lacks."""
    taken = inspect.signature(family.model_class.__init__).parameters  # type: ignore[misc]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in taken.values())
    config = json.loads(model.to_json_string())
    return {k: v for k, v in config.items() if not k.startswith("_") and (takes_all or k in taken)}


def _outline(model: nn.Module) -> dict[str, object]:
    modules = list(model.named_modules())[1:]
    kinds: dict[str, object] = {n: type(m) for n, m in modules if not isinstance(m, Layer)}
    return kinds | {key: tensor.shape for key, tensor in model.state_dict().items()}


def _check_numbers(config: Mapping[str, Any]) -> None:
    if any(abs(number) > _MAX_NUMBER for number in _whole_numbers(dict(config))):
        raise DiscretaError(f"the model is beyond the limit of {_MAX_NUMBER:,} for any size")


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _whole_numbers(item)
    elif isinstance(value, int):
        yield value
