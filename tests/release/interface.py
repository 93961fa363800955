"""What a user's scripts and command lines can rely on, as plain values."""

import importlib
import inspect
import json
import re
from pathlib import Path

import torch
from release.running import command

PACKAGES = ["discreta", "discreta.didicm", "discreta.aquarius"]
MODELS = ["didicm", "aquarius"]
_PLAIN = (type(None), bool, int, float, str, tuple, torch.dtype, torch.device)


def describe(checkout: Path):
    """Return the interface of the imported Discreta, whose source is in `checkout`."""
    manual = (checkout / "docs" / "config.md").read_text(encoding="utf-8")
    return {
        "names": dict(_names()),
        "commands": commands(),
        "settings": {model: list(_settings(model)) for model in MODELS},
        # No class of a study's config is exported, so the manual is what promises its keys.
        "study keys": re.findall(r"^\| `(\w+)`", manual.partition("## A study")[2], re.MULTILINE),
        "recipes": {
            model: sorted(path.stem for path in (checkout / "configs" / model).glob("*.yaml"))
            for model in MODELS
        },
    }


def exported(package):
    module = importlib.import_module(package)
    return {name: getattr(module, name) for name in module.__all__}


def parameters(value):
    """Return the name, kind and default of each parameter, or None if there is no signature."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[parameter.name, parameter.kind.name, _default(parameter)] for parameter in found]


def commands(words=()):
    """Return every command that `--help` leads to, with its flags and their listed choices."""
    text = command(*words, "--help").out
    flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)(?: \{(.*?)\})?", text, re.MULTILINE)
    choices = [f"{flag} {c}" for flag, listed in flags for c in listed.split(",") if listed]
    found = {" ".join(["discreta", *words]): [flag for flag, _ in flags] + choices}
    if below := re.search(r"\{([\w,-]+)\}\s+\.\.\.", text):
        for word in below[1].split(","):
            found |= commands((*words, word))
    return found


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    # The text of a config section grows with each new key, so its type has to stand for it.
    plain = isinstance(parameter.default, _PLAIN)
    return repr(parameter.default) if plain else type(parameter.default).__name__


def _names():
    for package in PACKAGES:
        for name, value in exported(package).items():
            yield f"{package}:{name}", parameters(value)
            own = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("discreta")]
            for member in sorted({member for base in own for member in vars(base)}):
                if member == "__call__" or not member.startswith(("_", "model_")):
                    yield f"{package}:{name}.{member}", parameters(getattr(value, member))


def _settings(model):
    """Yield `key=value` for the default of each config key, and for each of its choices."""
    config = exported(f"discreta.{model}")["Config"]
    schema = config.model_json_schema()

    def walk(section, defaults, prefix):
        for name, field in section["properties"].items():
            if "$ref" in field:
                inner = schema["$defs"][field["$ref"].rpartition("/")[2]]
                yield from walk(inner, defaults[name], f"{prefix}{name}.")
            else:
                for value in field.get("enum", [defaults[name]]):
                    yield f"{prefix}{name}={json.dumps(value)}"

    yield from walk(schema, config().model_dump(mode="json"), "")
