"""The backends, each of which is a module in `backends/`. Reading this table imports no torch."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType


@dataclass(frozen=True)
class Backend:
    name: str
    dtype: str | None = None
    """The type that it is fastest in, if that is not the device's."""
    advice: str = ""
    """What to try if its kernel fails."""

    @property
    def module(self) -> ModuleType:
        """It has `obstacle` and `build`, and perhaps `fuse` and `SWAPS`, as `native` does."""
        return import_module(f"{__package__}.backends.{self.name}")


_ALL = (
    Backend("native", "float32", advice="install Discreta again here"),
    Backend("int8"),
    Backend("unpack", advice="on CUDA, Triton needs Python's headers (python3-dev)"),
    Backend("dense"),
    Backend("int4", "bfloat16"),  # on the CPU as well, it is vectorised for bfloat16 alone
    Backend("w2a8", advice="on CUDA, Triton needs Python's headers (python3-dev)"),
)
BACKENDS = {backend.name: backend for backend in _ALL}
CHOICES = ("auto", *sorted(BACKENDS))
