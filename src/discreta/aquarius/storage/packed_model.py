"""The packed classes, by the names that saved pipelines and pickles have. So it cannot move.

diffusers looks only in modules that are imported already. `aquarius` therefore imports this one,
which imports nothing until a class is asked for.
"""

from contextlib import suppress
from importlib import import_module

from discreta.errors import DiscretaError


def __getattr__(name: str) -> type:
    if name == "ModelMixin":  # a stock pipeline looks here for a part's base class
        return import_module("diffusers").ModelMixin
    if name == "PreTrainedModel":
        return import_module("transformers").PreTrainedModel
    with suppress(DiscretaError):
        if name.startswith("Packed"):
            classes = import_module(f"{__package__}.packed_classes")
            return classes.class_named(name.removeprefix("Packed"))
        if name[:1].isupper():  # a text encoder
            return import_module(f"{__package__}.streamed").loader_named(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
