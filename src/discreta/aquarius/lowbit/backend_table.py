"""The backends, each of which is a module in `backends/`. Reading this table imports no torch."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType


@dataclass(frozen=True)
class Backend:
    name: str
    dtype: str | None = None
    """The type that it is fastest in, if that is not the device's."""
    two_bit: bool = False
    """Whether its weights stay at two bits."""
    cpu_only: bool = False
    advice: str = ""
    """What to try if its kernel fails."""

    @property
    def module(self) -> ModuleType:
        """It has `obstacle` and `build`, and perhaps `drawback` and `fuse`, as `native` does."""
        return import_module(f"{__package__}.backends.{self.name}")


_PREFERRED_FIRST = (
    Backend("native", "float32", two_bit=True, cpu_only=True, advice="install Discreta again here"),
    Backend("int8", cpu_only=True),
    Backend("unpack", two_bit=True, advice="on CUDA, Triton needs Python's headers (python3-dev)"),
    Backend("dense"),  # runs anywhere, so "auto" looks no further
    Backend("int4", "bfloat16"),  # on the CPU as well, it is vectorised for bfloat16 alone
)
BACKENDS = {backend.name: backend for backend in _PREFERRED_FIRST}
CHOICES = ("auto", *sorted(BACKENDS))
