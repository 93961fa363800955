"""Write docs/config.md from the config classes. A test fails when the page is out of date."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from discreta import aquarius, didicm
from discreta.config import keys_of
from discreta.didicm.run.study import Study

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Config keys

<!-- Written by docs/generate_config.py. Edit the classes' docstrings, then run it. -->

`train` reads the defaults below, then the file or recipe in `--config`, then `key=value`
overrides from left to right. A file may nest its keys or write them with dots. A recipe's name is
that of a file in `configs/`; recipes ship with the package. The run's `config.yaml` records the
values in effect.

A value is read by the type of its key, so `5e-4` is a number for `optimizer.lr` and `007` is text
for `output_dir`. Write lists as `[64, 128]`, and no value as `null`. An unknown key, or one given
twice in a file, is an error. Setting one of `train.steps`, `train.epochs` and `train.minutes`
clears the others from a recipe.
"""


BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def allowed(field: FieldInfo) -> str:
    """Return a key's choices, or else the bounds on its number."""
    for kind in (field.annotation, *get_args(field.annotation)):
        if get_origin(kind) is Literal:
            return ", ".join(f"`{choice}`" for choice in get_args(kind))
    return ", ".join(
        f"{sign} {getattr(bound, name):,}"
        for bound in field.metadata
        for name, sign in BOUNDS.items()
        if hasattr(bound, name)
    )


def table(title: str, fields: Iterable[tuple[str, FieldInfo]]) -> str:
    rows = [f"## {title}\n", "| Key | Default | Values | Meaning |", "|---|---|---|---|"]
    for key, field in fields:
        default = field.get_default(call_default_factory=True, validated_data={})
        shown = "required" if field.is_required() else f"`{json.dumps(default)}`"
        if key == "version":
            shown = "the newest"
        rows.append(f"| `{key}` | {shown} | {allowed(field)} | {field.description} |")
    return "\n".join(rows) + "\n"


def overlay(when: str, values: Mapping[str, Any]) -> str:
    listed = ", ".join(f"`{key}={json.dumps(value)}`" for key, value in values.items())
    return f"{when}, these are the defaults instead: {listed}.\n"


def page() -> str:
    labels, images = (dict(keys_of(model.Config)) for model in (didicm, aquarius))
    shared = {
        key: field
        for key, field in labels.items()
        if key in images
        and (field.default, field.description) == (images[key].default, images[key].description)
    }
    parts = [
        INTRODUCTION,
        table("Both models", shared.items()),
        table("DiDiCM", (item for item in labels.items() if item[0] not in shared)),
        overlay("With `model.conditioning=all`", didicm.config.PAPER),
        overlay("With `model.conditioning=bayes`", didicm.config.BAYES),
        overlay("With `model.frozen=true`", didicm.config.FROZEN),
        overlay("Without data", didicm.config.DEMO),
        table("Aquarius", (item for item in images.items() if item[0] not in shared)),
        overlay("Without data", aquarius.config.DEMO),
        table("A study", keys_of(Study)),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
