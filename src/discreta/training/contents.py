"""Identifying what a user passes in Python, such as a network or a loss, by what it is made of.

Names, addresses and files say nothing in a notebook, where a cell is edited and run again. So an
object is described by its class, its attributes, and the bytecode of the user's own classes and
functions, with the values that this code reads. A library's code is known by its name alone.
"""

import dis
import hashlib
import inspect
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from discreta.training.world import MAY_BE_UNUSED

LAYERS = "layers"
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, Enum, torch.dtype, np.generic)
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)
_BOOKKEEPING = {*vars(nn.Module()), MAY_BE_UNUSED} - {"_modules", "_parameters", "_buffers"}
_MOST_SETTINGS = 4  # a tensor of so few values is a setting, such as a mean; a larger may be random
_WRITING_METHODS = {"append", "extend", "add", "update", "setdefault"}


def identity_of(supplied: object, is_network: bool = False) -> dict[str, str]:
    """Return the digests that a run records of `supplied`.

    A network's tensors may be drawn at random, so they count by their shapes alone. Any other's,
    such as a loss's class weights or a quantizer's thresholds, count by their values.

    Bytecode changes with Python, and a layer's attributes with torch. Those digests have the
    versions in their keys, so after an upgrade only the kinds of torch's layers are compared.
    """
    modules = supplied.named_modules() if isinstance(supplied, nn.Module) else ()
    layers = [(n, type(m).__name__) for n, m in modules if type(m).__module__.startswith("torch.")]
    library = f"torch {torch.__version__.partition('+')[0]}"
    python = sys.implementation.cache_tag
    describe = partial(_Description, with_values=not is_network)
    return {
        LAYERS: describe(layers, with_code=False).digest(),
        f"attributes in {library}": describe(supplied, with_code=False).digest(),
        f"code in {library}, {python}": describe(supplied, with_code=True).digest(),
    }


class _Description:
    def __init__(self, value: object, with_code: bool, with_values: bool) -> None:
        self._with_values = with_values
        self._with_code = with_code
        self._hash = hashlib.sha256()
        # Places tell which layers are shared. Holding an object keeps its id from being reused.
        self._places: dict[int, tuple[int, object]] = {}
        self._add(value)

    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def _write(self, text: str) -> None:
        self._hash.update(f"{text!a}\n".encode())

    def _add(self, value: object) -> None:
        if isinstance(value, _PLAIN):
            self._write(repr(value))
        elif isinstance(value, set | frozenset):
            items = (_Description(item, self._with_code, self._with_values) for item in value)
            self._write(str(sorted(item.digest() for item in items)))
        elif isinstance(value, tuple):
            self._write(f"{len(value)} items")
            for item in value:
                self._add(item)
        elif id(value) in self._places:
            self._write(f"as at {self._places[id(value)][0]}")
        else:
            self._places[id(value)] = len(self._places), value
            self._add(self._parts(value))

    def _parts(self, value: object) -> tuple[object, ...]:
        if isinstance(value, Tensor | np.ndarray):
            return _of_array(value, self._with_values)
        if isinstance(value, list):
            return tuple(value)
        if isinstance(value, Mapping):
            return tuple(value.items())
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, nn.Module):
            return _of_module(value)
        if isinstance(value, type) or inspect.isroutine(value):
            return self._of_definition(value)
        if isinstance(value, ModuleType):
            return (value.__name__,)
        # A library's own objects, such as a logger or a progress bar, change by themselves.
        return type(value), _attributes(value) if _is_record(value) else ()

    def _of_definition(self, value: object) -> tuple[object, ...]:
        if isinstance(value, FunctionType):
            if _is_library_file(value.__code__.co_filename):
                return value.__qualname__, getattr(value, "__wrapped__", None)
            return _of_function(value) if self._with_code else ()
        if isinstance(value, type) and not _is_library(value):
            return (value.__bases__, _members(value)) if self._with_code else ()
        return (getattr(value, "__qualname__", None),)


def _of_array(array: Tensor | np.ndarray, with_values: bool) -> tuple[object, ...]:
    if isinstance(array, Tensor) and nn.parameter.is_lazy(array):
        return ()
    shape = tuple(array.shape)
    if isinstance(array, nn.Parameter):
        return shape, array.dtype, array.requires_grad
    is_setting = with_values or np.prod(shape) <= _MOST_SETTINGS
    return shape, str(array.dtype), repr(array.tolist()) if is_setting else None


def _of_module(module: nn.Module) -> tuple[object, ...]:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return type(module), _attributes(module, _BOOKKEEPING), hooks


def _attributes(value: object, ignored: Collection[str] = ()) -> tuple[tuple[str, object], ...]:
    names = {*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())} - {*ignored}
    return tuple((name, getattr(value, name, None)) for name in sorted(names))


def _members(kind: type) -> tuple[tuple[str, object], ...]:
    """Return a class's methods and constants, without what Python and torch keep there."""
    found: dict[str, object] = {}
    for name, member in sorted(vars(kind).items()):
        if isinstance(member, staticmethod | classmethod):
            found[name] = member.__func__
        elif isinstance(member, property):
            found[name] = member.fget
        elif isinstance(member, cached_property):
            found[name] = member.func
        elif isinstance(member, FunctionType) or not name.startswith("__"):
            found[name] = member
    return tuple(found.items())


def _of_function(function: FunctionType) -> tuple[object, ...]:
    """Return its instructions, which omit lines and comments, and the outer values it reads."""
    steps = list(_instructions(function.__code__))
    outer = {name: function.__globals__[name] for name in _globals(steps) & {*function.__globals__}}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            outer[name] = cell.cell_contents
    names = {step.argval for step in steps if isinstance(step.argval, str)}
    read = tuple(_narrowed(outer[name], names) for name in sorted(outer.keys() - _written(steps)))
    code = tuple(
        (step.opname, None if isinstance(step.argval, CodeType) else step.argval) for step in steps
    )
    return code, function.__defaults__, function.__kwdefaults__, read


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        is_constant = step.opcode in dis.hasconst  # `dis` leaves a call's keywords unread
        yield step._replace(argval=code.co_consts[step.arg or 0]) if is_constant else step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)


def _globals(steps: list[dis.Instruction]) -> set[str]:
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _written(steps: list[dis.Instruction]) -> set[str]:
    """Return the outer variables that the code itself changes: a counter, or a list of losses."""
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for place, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            use, *following = steps[place + 1 : place + 3]
            assigns_item = use.opname.startswith("LOAD") and any(
                later.opname in ("STORE_SUBSCR", "COPY") for later in following
            )
            assigns = assigns_item or use.opname == "STORE_ATTR"
            if assigns or (isinstance(use.argval, str) and use.argval in _WRITING_METHODS):
                written.add(step.argval)
    return written


def _narrowed(value: object, names: set[str]) -> object:
    """Of a script's settings or a user's module, return the entries that the code names.

    The others, such as the number of epochs, may change before a resume.
    """
    is_own_module = isinstance(value, ModuleType) and not _is_library_module(value)
    entries = value
    if is_own_module or (_is_record(value) and not callable(value)):
        entries = dict(_attributes(value))
    if isinstance(entries, Mapping) and (named := names & entries.keys()):
        return tuple((name, entries[name]) for name in sorted(named))
    return value


def _is_record(value: object) -> bool:
    """Return whether the object's attributes are settings: a user's object, or a config."""
    if isinstance(value, SimpleNamespace | Namespace) or not _is_library(type(value)):
        return True
    return type(value).__name__.endswith("Config")


def _is_library(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    # A class that `exec` made in a bare namespace says that it is a builtin.
    if module is None or (kind.__module__ == "builtins" and "forward" in vars(kind)):
        return False
    return _is_library_module(module)


def _is_library_module(module: ModuleType) -> bool:
    if module.__name__.partition(".")[0] in ("torch", *sys.builtin_module_names):
        return True
    return module.__name__ != "__main__" and _is_library_file(vars(module).get("__file__") or "")


@cache
def _is_library_file(file: str) -> bool:
    is_inside = any(Path(file).is_relative_to(str(folder)) for folder in _LIBRARY_FOLDERS)
    return is_inside or file.startswith("<frozen ")
