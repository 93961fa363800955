"""Starting a command quickly. Most of the wait is other libraries' imports."""

import gc
import importlib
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
