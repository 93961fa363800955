"""The packed classes, by the names that saved pipelines and pickles have. So it cannot move.

diffusers looks only in modules that are imported already. `aquarius` therefore imports this one,
which imports nothing until a class is asked for.
"""

from contextlib import suppress
from importlib import import_module

from discreta.errors import DiscretaError

_HINTS = ("low_cpu_mem_usage", "use_safetensors")  # which always hold


def asked_device(device_map: object = None, **options: object) -> str:
    """Return the device among a pipeline's options for loading a part, and refuse any other."""
    if asked := [key for key, value in options.items() if value and key not in _HINTS]:
        raise DiscretaError(f"a packed model takes no {asked[0]}; open it with load_packed")
    if not isinstance(device_map, str | None):
        raise DiscretaError("a packed model lies on one device; give its name as the device_map")
    return device_map or "cpu"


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
