"""What a packed model keeps beside its layers, so that it can be moved, adapted and saved."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit import backends
from discreta.aquarius.lowbit.backends import low_rank
from discreta.aquarius.lowbit.backends.native.stand_ins import restore_blocks
from discreta.aquarius.lowbit.backends.swaps import swapping
from discreta.aquarius.lowbit.casting import cast
from discreta.aquarius.lowbit.changes import with_changes
from discreta.aquarius.lowbit.filling import Filler
from discreta.aquarius.lowbit.packed_file import PackedFile
from discreta.aquarius.lowbit.selection import swappable

Adapter = dict[str, tuple[Tensor, Tensor]]  # a LoRA: each layer's factors, `down` and `up`
Note = Callable[[str], None]  # is told which backend "auto" took


class PackedState:
    """`file` is the source of truth.

    A backend's layout fits one device and type alone, so moving the model builds its layers anew.
    """

    backend: str
    """The backend in use, which is never "auto"."""
    device: torch.device
    dtype: torch.dtype
    """The type that the model computes in."""

    def __init__(self, file: PackedFile, model: nn.Module, is_foreign: bool, note: Note) -> None:
        self.file = file
        self._note = note
        self._filler = Filler(file, model, is_foreign)
        self.adaptable = {name: layer.weight.shape for name, layer in swappable(model).items()}
        self.adapters: dict[str, Adapter] = {}
        self.active: dict[str, float] = {}

    def fill(
        self, model: nn.Module, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        usual = torch.float32 if self._filler.is_foreign else None
        shapes = self._filler.low_bit_shapes
        choice = backends.choose(backend, self.file.mode, device, dtype, usual, shapes)
        if backend == "auto":
            kind = str(choice.dtype).removeprefix("torch.")
            remark = f" ({choice.remark})" if choice.remark else ""
            self._note(f"backend: {choice.name}, in {kind} on {device}{remark}")
        restore_blocks(model)
        self.backend = choice.name
        self.device = device
        self.dtype = choice.dtype
        self._request = backend, dtype
        self._filler.fill(model, self.file, self.backend, device, self.dtype)
        self.adapt(model, self.adapters, self.active)

    def take_over(self, module: nn.Module) -> None:
        """Serve the moves and the calls of a module whose class knows nothing of packing."""
        vars(module).update(_packed_state=self, _apply=partial(self.move, module))
        vars(module).update(_call_impl=partial(self._call, module))
        module.register_forward_pre_hook(self.cast, with_kwargs=True)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.running():
            return type(module)._call_impl(module, *args, **kwargs)

    def running(self) -> AbstractContextManager[Any]:
        """Return the context of a call, in which some of torch's functions have faster forms."""
        return swapping(self.backend, self.device, self.dtype)

    def adapt(self, model: Any, adapters: dict[str, Adapter], active: dict[str, float]) -> None:
        """Keep these LoRAs, and give each layer the weighted sum of the `active` ones."""
        restore_blocks(model)
        low_rank.detach_all(model)
        self.adapters = adapters
        self.active = active
        for name in {name for key in active for name in adapters[key]}:
            terms = [(*adapters[key][name], active[key]) for key in active if name in adapters[key]]
            down = torch.cat([down for down, _, _ in terms])
            up = torch.cat([up * weight for _, up, weight in terms], 1)
            factors = (factor.to(self.device, self.dtype) for factor in (down, up))
            low_rank.attach(model.get_submodule(name), *factors)
        self.accelerate(model)

    def accelerate(self, model: nn.Module) -> None:
        """Give the model, or its VAE's decoder, the backend's own blocks if it has any."""
        if fuse := getattr(backends.BACKENDS[self.backend].module, "fuse", None):
            fuse(model)

    def move(self, model: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Serve `.to`, `.cuda`, `.half` and the like, in place of `nn.Module._apply`."""
        # No model computes in float64, so this probe shows whether a type was asked for.
        probe_type = torch.float32 if self.device.type == "mps" else torch.float64
        try:
            probe = fn(torch.empty(0, dtype=probe_type, device=self.device))
        except TypeError:  # MPS has no float64
            probe = fn(torch.empty(0, dtype=(probe_type := torch.float32), device=self.device))
        backend, dtype = self._request
        dtype = dtype if probe.dtype == probe_type else probe.dtype
        if probe.device != self.device or (dtype or self.dtype) != self.dtype:
            self.file = self.current_file(model)
            self.fill(model, backend, probe.device, dtype)
        return model

    def cast(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return a call's arguments in the model's type."""
        return cast((args, kwargs), self.dtype, channels_last=not self._filler.is_foreign)

    def current_file(self, model: nn.Module) -> PackedFile:
        """Return `file` with what has changed in the model since it was filled."""
        filler = self._filler
        layers = filler.stand_ins(filler.layers, self.file, self.backend, self.device, self.dtype)
        built = (item for name, layer in layers for item in layer.named_buffers(name))
        plain = ((k, self.file.unquantized(k)) for k in filler.stored if not filler.is_built(k))
        return with_changes(self.file, model, chain(built, plain))


def state_of(model: nn.Module) -> PackedState | None:
    found = vars(model).get("_packed_state")
    return found if isinstance(found, PackedState) else None
