"""Finding the compiled library that this CPU runs best, and calling it on torch's threads."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch

from discreta.aquarius.lowbit.backends.native import compiler
from discreta.errors import DiscretaError

PATH_VARIABLE, FOLDER_VARIABLE = "DISCRETA_NATIVE_PATH", "DISCRETA_NATIVE_DIR"
Calls = list[tuple["Library", str, ctypes.Structure]]
_HEARD: ContextVar[Calls | None] = ContextVar("heard", default=None)


class _Pool(ctypes.Structure):
    _fields_ = (("parallel_for", ctypes.c_void_p), ("threads", ctypes.c_int64))


class Library:
    def __init__(self, path: str, file: Path) -> None:
        self.path, self._functions = path, ctypes.CDLL(str(file))
        self.can_fold = bool(self._functions.can_fold())
        # A handle also finds the symbols of the libraries that its own depends on.
        torch_library = ctypes.CDLL(torch._C.__file__)
        self._parallel_for = ctypes.cast(torch_library.torch_parallel_for, ctypes.c_void_p)

    def __reduce__(self) -> tuple[Any, tuple[()]]:
        return load, ()  # a copied or pickled model opens the library of the machine that it is on

    def call(self, name: str, job: ctypes.Structure) -> None:
        """Run a kernel, without the GIL. The caller has checked every pointer and size in `job`."""
        if (calls := _HEARD.get()) is not None:
            calls.append((self, name, job))
        function, pool = _prepared(self, name, torch.get_num_threads())
        if not function(pool, ctypes.byref(job)):
            raise MemoryError(f"the native kernel '{name}' ran out of memory")


@contextmanager
def listening() -> Iterator[Calls]:
    """Collect the calls that this thread makes."""
    calls: Calls = []
    token = _HEARD.set(calls)
    try:
        yield calls
    finally:
        _HEARD.reset(token)


@cache
def _prepared(library: Library, name: str, threads: int) -> tuple[Any, Any]:
    function = getattr(library._functions, name)
    function.restype = ctypes.c_bool
    return function, ctypes.byref(_Pool(library._parallel_for, threads))


def available_paths() -> list[str]:
    """Return the paths that were compiled and that this CPU can run, the fastest first."""
    return list(_files(os.environ.get(FOLDER_VARIABLE)))


def obstacle() -> str | None:
    paths, forced = available_paths(), os.environ.get(PATH_VARIABLE)
    if not paths:
        return (
            "its kernel was not compiled when Discreta was installed; install a C++ compiler "
            "(g++ or clang++), and then Discreta again"
        )
    if forced and forced not in paths:
        raise DiscretaError(
            f"{PATH_VARIABLE} is '{forced}', and this machine has {', '.join(paths)}"
        )
    return None


def load() -> Library:
    """Return the library of the fastest path, or of the one that the environment names."""
    if problem := obstacle():
        raise DiscretaError(f"the native backend cannot run: {problem}")
    files = _files(os.environ.get(FOLDER_VARIABLE))
    path = os.environ.get(PATH_VARIABLE) or next(iter(files))
    return _opened(path, files[path])


@cache
def of_path(path: str) -> Library:
    """Return the library of a path that is available. An operator can only be given its name."""
    return _opened(path, _files(os.environ.get(FOLDER_VARIABLE))[path])


@cache
def _opened(path: str, file: Path) -> Library:
    return Library(path, file)


@cache
def _files(folder: str | None) -> dict[str, Path]:
    files = {
        path: Path(folder or compiler.HERE, compiler.library_name(path))
        for path in compiler.paths()
    }
    if not files["portable"].is_file():
        return {}
    cpu_runs = ctypes.CDLL(str(files["portable"])).cpu_runs
    cpu_runs.restype = ctypes.c_bool
    return {
        path: file for path, file in files.items() if file.is_file() and cpu_runs(path.encode())
    }
