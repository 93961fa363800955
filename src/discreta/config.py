"""Configs: frozen pydantic models, read from YAML and from `key=value` overrides."""

import difflib
import filecmp
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from discreta.errors import DiscretaError
from discreta.files import PathLike, read_text
from discreta.versions import Format, Stored

MAX_BYTES = 256_000
MAX_DEPTH = 16
MAX_VALUES = 50_000  # after aliases are expanded

# Keys that say one thing in several ways. Setting one clears the others in the layers below.
_ALTERNATIVES = [("steps", "epochs", "minutes"), ("warmup_steps", "warmup_epochs")]


def _in_order(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("the first value must be below the second")
    return pair


Interval = Annotated[tuple[float, float], AfterValidator(_in_order)]


class Section(BaseModel):
    """A group of config keys. The docstring under each key is its line in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        types = {annotation, *get_args(annotation)}
        if isinstance(value, bool) and bool not in types:
            raise ValueError("true or false is no value for this key")
        if value is None and _is_section(annotation):
            return {}  # a heading with every line under it commented out
        if isinstance(value, Path):
            return str(value)
        if int in types and isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d", value):
            return float(value)
        return value


@dataclass(frozen=True)
class _Origin:
    """Where values came from, which has no bearing on whether two configs are equal."""

    revised: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys that hold a shipped recipe's new values, and that the user has left alone."""


class Document(Section):
    """A whole config file."""

    recipes: ClassVar[str]
    """The folder under `configs/` in which a bare recipe name is looked up."""

    format: ClassVar[Format]
    """Its version, and the migrations from earlier ones."""
    revised: ClassVar[Mapping[str, Collection[str]]] = {}
    """For each shipped recipe, the keys that it has changed since the first release."""
    _origin: _Origin = _Origin()

    version: int = Field(1, ge=1, validate_default=True)
    """The version of the config format. A run's `config.yaml` keeps the meaning that it had."""

    @field_validator("version")
    @classmethod
    def _is_readable(cls, version: int) -> int:
        if version > cls.format.version:
            raise ValueError(f"this Discreta reads up to version {cls.format.version}; upgrade it")
        return cls.format.version

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise DiscretaError(explain(type(self), error)) from None

    @classmethod
    def upgraded(cls, stored: Mapping[str, Any], source: object = "the stored config") -> Stored:
        """Return stored values as today's version holds them, with the meaning that they had."""
        values = cls.format.upgraded(stored, stored.get("version", 1), source)
        return values | {"version": cls.format.version}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**cls.upgraded(stored))

    @classmethod
    def load(cls, path: PathLike | None = None, overrides: Sequence[str] = ()) -> Self:
        """Return the config in a file or named recipe, with `key=value` overrides on top."""
        values: dict[str, Any] = {}
        revised: set[str] = set()
        if path is not None:
            file = find_recipe(path, cls.recipes)
            values = cls._from_file(read_yaml(file), file)
            if file.stem in cls.revised and filecmp.cmp(file, _shipped(cls.recipes)[file.stem]):
                revised = set(cls.revised[file.stem])
        for override in map(_parse_override, overrides):
            values = merge(values, override)
            revised -= dict(flatten(override)).keys()
        try:
            return cls(**values)._with_revised(revised)
        except DiscretaError as error:
            source = "" if path is None else f"{path}{' with overrides' if overrides else ''}: "
            raise DiscretaError(f"{source}{error}") from None

    @classmethod
    def _from_file(cls, values: dict[str, Any], file: Path) -> dict[str, Any]:
        try:
            return nest(values)
        except DiscretaError as error:
            raise DiscretaError(f"{file}: {error}") from None

    def updated(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with `values`, whose keys may be dotted, in place of its own."""
        copy = type(self)(**merge(self.model_dump(exclude_unset=True), nest(values)))
        return copy._with_revised(self._origin.revised - dict(flatten(values)).keys())

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which `values` fill the keys that were not set."""
        copy = type(self)(**merge(nest(values), self.model_dump(exclude_unset=True)))
        return copy._with_revised(self._origin.revised)

    def _with_revised(self, keys: Collection[str]) -> Self:
        self._origin = _Origin(frozenset(keys))
        return self

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


D = TypeVar("D", bound=Document)
Overrides = Mapping[str, Any] | Sequence[str]
"""Keys with their values, which may be dotted, or words as the command line takes them."""


def as_config(kind: type[D], given: object, overrides: Overrides | None = None) -> D:
    """Return a config from itself, a file, a recipe's name, a mapping of keys, or None."""
    if isinstance(given, kind):
        config = given
    elif given is None or isinstance(given, str | os.PathLike):
        config = kind.load(given)
    elif isinstance(given, Mapping):
        config = kind().updated(given)
    else:
        raise DiscretaError(
            f"the config is a {type(given).__module__}.{type(given).__name__}; "
            f"pass a {kind.recipes}.Config, a YAML file or the name of a recipe"
        )
    if isinstance(overrides, Mapping):
        return config.updated(overrides)
    words = [overrides] if isinstance(overrides, str) else overrides or []
    if not isinstance(words, Sequence) or not all(isinstance(word, str) for word in words):
        raise DiscretaError("overrides must be a mapping of keys, or a list of 'key=value'")
    return config.updated(reduce(merge, map(_parse_override, words), {})) if words else config


def chosen_keys(config: Document) -> dict[str, Any]:
    """Return the dotted keys that the user set, as JSON. A recipe's revisions are not theirs."""
    values = flatten(config.model_dump(mode="json", exclude_unset=True))
    return {k: v for k, v in values if k not in config._origin.revised and v != {}}


def find_recipe(path: PathLike, folder: str) -> Path:
    """Return the file at `path`, or else the recipe of that name that ships with Discreta."""
    if (file := Path(path).expanduser()).is_file():
        return file
    recipes = _shipped(folder)
    if file.parent in (Path(), Path("configs", folder)) and file.stem in recipes:
        return recipes[file.stem]
    raise DiscretaError(f"{path}: no such config file; the recipes are {', '.join(recipes)}")


def _shipped(folder: str) -> dict[str, Path]:
    package = Path(__file__).parent
    root = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {recipe.stem: recipe for recipe in sorted((root / folder).glob("*.yaml"))}


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise DiscretaError(f"{path}: a config may have at most {MAX_BYTES:,} bytes")
    values = _parse_yaml(read_text(path), str(path))
    if values is not None and not isinstance(values, dict):
        raise DiscretaError(f"{path}: expected lines of the form 'key: value'")
    return values or {}


def _parse_yaml(text: str, source: str) -> Any:
    """Return the document with its scalars left as text, for the key's type to interpret.

    YAML's own guesses read `5e-4` as text, and a folder named `007` as a number.
    """
    too_deep = f"{source}: a config may nest at most {MAX_DEPTH} levels deep"
    count = 0

    def convert(node: yaml.Node, keys: tuple[str, ...]) -> Any:
        nonlocal count
        count += 1
        if len(keys) > MAX_DEPTH:
            raise DiscretaError(too_deep)
        if count > MAX_VALUES:
            raise DiscretaError(f"{source}: a config may hold at most {MAX_VALUES:,} values")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, (*keys, str(i))) for i, item in enumerate(node.value)]
        values: dict[str, Any] = {}
        for key_node, item in node.value:
            line = f"{source}, line {key_node.start_mark.line + 1}"
            if not isinstance(key := key_node.value, str):
                raise DiscretaError(f"{line}: a key must be plain text")
            if key in values:
                raise DiscretaError(f"{line}: key '{'.'.join((*keys, key))}' is given twice")
            values[key] = convert(item, (*keys, key))
        return {**values.pop("<<"), **values} if isinstance(values.get("<<"), dict) else values

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise DiscretaError(too_deep) from None
    except yaml.YAMLError as error:
        raise DiscretaError(f"{source}: not valid YAML: {error}") from None
    return None if root is None else convert(root, ())


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise DiscretaError(f"'{override}' is not of the form key=value, as in train.steps=100")
    is_yaml = text in ("", "null") or text.startswith(("[", '"', "'"))
    return nest({key.strip(): _parse_yaml(text, override[:80]) if is_yaml else text})


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with dotted keys turned into nested mappings."""
    nested: dict[str, Any] = {}
    for key, value in flatten(values):
        *parents, last = key.split(".")
        if len(parents) > MAX_DEPTH:
            raise DiscretaError(f"a key may nest at most {MAX_DEPTH} levels deep: '{key[:80]}'")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                break
        if not isinstance(level, dict) or last in level:
            raise DiscretaError(f"key '{key}' is given twice")
        level[last] = value
    return nested


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", dict(value) if isinstance(value, Mapping) else value


def merge(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for keys in _ALTERNATIVES:
        if any(above.get(key) is not None for key in keys):
            merged = {key: value for key, value in merged.items() if key not in keys}
    for key, value in above.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nested else value
    return merged


def keys_of(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key of a config class, with its pydantic field."""
    for name, info in section.model_fields.items():
        annotation: Any = info.annotation
        if _is_section(annotation):
            yield from keys_of(annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", info


def explain(section: type[BaseModel], error: ValidationError) -> str:
    """Return pydantic's findings in terms of dotted keys."""
    known = [key for key, _ in keys_of(section)]
    problems = []
    for problem in error.errors()[:5]:
        key, value = ".".join(map(str, problem["loc"])), problem["input"]
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            key, _ = next(flatten({key: value}))
            same_leaf = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            nearest = difflib.get_close_matches(key, known, 1, 0.85) or difflib.get_close_matches(
                key, same_leaf or known, 1, 0
            )
            problems.append(f"unknown key '{key}'; did you mean '{nearest[0]}'?")
        elif problem["type"] == "model_type":
            example = next((k for k in known if k.startswith(f"{key}.")), key)
            problems.append(f"'{key}' is a group of keys, such as '{example}'")
        elif isinstance(value, Mapping):
            problems.append(f"'{key}': {reason}" if key else reason)
        else:
            problems.append(f"'{key}' is {repr(value)[:80]}: {reason[0].lower()}{reason[1:]}")
    return "\n".join(problems)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)
