"""Starting a command quickly. Most of the wait is other libraries' imports."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence


def import_quickly(module: str, unneeded: Sequence[str] = ()) -> None:
    """Import a command's module, in a process that does nothing else: the effects last.

    diffusers and transformers import optional packages wherever they find them, so the `unneeded`
    ones are made to look absent.
    """
    for name in unneeded:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    gc.disable()  # imports make a million lasting objects, which each collection would walk again
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def granted_cores() -> int:
    """A scheduler such as Slurm grants a job only some of the machine's cores."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
