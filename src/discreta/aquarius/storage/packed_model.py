"""Models that run from their packed file, and never exist dense unless their backend is."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from diffusers import ModelMixin  # noqa: F401  a stock pipeline looks here for a part's base class
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.low_rank import CALL
from discreta.aquarius.lowbit.layers import low_bit_layers
from discreta.aquarius.storage.casting import callers_type, cast
from discreta.aquarius.storage.families import OWN, foreign_family
from discreta.aquarius.storage.hub import model_here_or_on_hub
from discreta.aquarius.storage.lora import TakesLora
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile
from discreta.aquarius.storage.packed_state import PackedState
from discreta.aquarius.storage.provenance import shareable
from discreta.console import warn
from discreta.devices import resolve_device
from discreta.errors import DiscretaError
from discreta.files import PathLike


class PackedModel(TakesLora, nn.Module):
    """What a packed model adds to its own class, of which it remains an instance."""

    _packed_state: PackedState

    @staticmethod
    def build(
        file: ModelFile, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> Any:
        family = file.blueprint.family
        model = file.blueprint.shell(family.model_class and _packed_class(family.model_class))
        model._packed_state = PackedState(file, model, family.is_foreign)
        model._packed_state.fill(model, backend, device, dtype)
        return model.eval()

    @classmethod
    def from_pretrained(
        cls,
        path: PathLike,
        torch_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Any:
        """Open what `save_pretrained` wrote. A stock pipeline calls this for its own folder."""
        hints = ("low_cpu_mem_usage", "use_safetensors")  # which always hold
        if asked := [key for key, value in options.items() if value and key not in hints]:
            raise DiscretaError(f"a packed model takes no {asked[0]}; open it with load_packed")
        return load_packed(path, dtype=dtype or torch_dtype)

    def save_pretrained(self, save_directory: PathLike, **_: Any) -> None:
        as_model_file(self).write(Path(save_directory, FILE_NAME))

    @property
    def file(self) -> ModelFile:
        return self._packed_state.file

    @property
    def backend(self) -> str:
        """The backend in use, which is never "auto"."""
        return self._packed_state.backend

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model computes in."""
        return self._packed_state.dtype

    @property
    def device(self) -> torch.device:
        return self._packed_state.device

    @property
    def adaptations(self) -> int:
        """A count that rises whenever the LoRAs in effect change."""
        return self._packed_state.adaptations

    def accelerate(self, model: nn.Module) -> None:
        """Give a VAE's decoder the backend's own blocks, if it has any."""
        self._packed_state.accelerate(model)

    def resident_bytes(self) -> int:
        """Return the size of the weights that this backend keeps on its device."""
        hidden = sum(getattr(module, "opaque_bytes", 0) for module in self.modules())
        return hidden + sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    def fuse_qkv_projections(self) -> NoReturn:
        raise DiscretaError(
            "fuse_qkv_projections joins dense weights, and a packed model's projections stay "
            "apart; leave the call out, as it would change no output"
        )

    def enable_layerwise_casting(self, *_: Any, **__: Any) -> NoReturn:
        raise DiscretaError(
            "a packed model's weights cannot be cast or offloaded layer by layer, and are smaller "
            "than 8-bit ones already; move the whole model with .to"
        )

    enable_group_offload = enable_layerwise_casting

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._packed_state.move(self, fn)


@cache
def _packed_class(stock: Any) -> type:
    @wraps(stock.forward)  # some pipelines read its signature
    def forward(self: PackedModel, *args: Any, **kwargs: Any) -> Any:
        asked = callers_type([*args, *kwargs.values()])
        args, kwargs = self._packed_state.cast(self, args, kwargs)
        options = [value for key, value in kwargs.items() if key.endswith("attention_kwargs")]
        scales = [option["scale"] for option in options if option and "scale" in option]
        outer = CALL.scale
        CALL.scale = scales[0] if scales else 1.0
        try:
            with torch.no_grad():
                output = stock.forward(self, *args, **kwargs)
        finally:
            CALL.scale = outer
        # A scheduler passes the type on to the pipeline's other models.
        return output if asked in (None, self._packed_state.dtype) else cast(output, asked)

    members = {"forward": forward, "__init__": stock.__init__, "__module__": __name__}
    return type(f"Packed{stock.__name__}", (PackedModel, stock), members)


def __getattr__(name: str) -> type:
    """Find a packed class by its name, as pickle does, and a saved stock pipeline.

    Such a pipeline's index names this module, which therefore cannot move.
    """
    own = {f"Packed{family.model_class.__name__}": family for family in OWN if family.model_class}
    try:
        if name.startswith("Packed"):
            family = own.get(name) or foreign_family(name.removeprefix("Packed"))
            return _packed_class(family.model_class)
    except DiscretaError:
        pass
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _state_of(model: nn.Module) -> PackedState | None:
    found = vars(model).get("_packed_state")
    return found if isinstance(found, PackedState) else None


def as_model_file(model: nn.Module) -> ModelFile:
    """Return a model's packed form. A loaded one has it, and must not be quantized again."""
    model = getattr(model, "_orig_mod", model)  # from under torch.compile
    if state := _state_of(model):
        if state.adapters:
            raise DiscretaError(
                "a packed file holds no LoRA; keep the LoRA's own file, and unload it before saving"
            )
        return _without_paths(state.current_file(model))
    return ModelFile.from_unet(model)


def _without_paths(file: ModelFile) -> ModelFile:
    """A file that names an encoder by its place on this machine is saved as a UNet alone."""
    sections = file.pipeline or {}
    names = [sections.get("text", {}).get("encoder"), sections.get("latents", {}).get("vae")]
    is_placed = any(name and Path(name).is_absolute() for name in names)
    pipeline = None if is_placed else file.pipeline
    return replace(file, pipeline=pipeline, training=shareable(file.training))


def save_packed(module: nn.Module, path: PathLike, *, compact: bool = False) -> None:
    """Write a module from `make_lowbit`, `build_unet` or `load_packed` to one file.

    With `compact`, a UNet's time-embedding path is stored in 8 bits.
    """
    file = as_model_file(module)
    if file.mode == "float" and not _state_of(module) and not low_bit_layers(module):
        warn("no layer is low-bit, so all weights are stored in 16 bits; call make_lowbit first")
    (file.compacted() if compact else file).write(Path(path).expanduser())


def load_packed(
    path: PathLike,
    backend: str = "auto",
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    into: nn.Module | None = None,
) -> Any:
    """Return the model of a packed file, a model folder or a hub id, in evaluation mode.

    A file can build diffusers' models. For any other, pass a module like the one that was saved as
    `into`, which is changed in place. By default Aquarius's UNets compute in the fastest `dtype`,
    and other models in float32.
    """
    target, location = resolve_device(device), model_here_or_on_hub(path, with_encoders=False)
    file = ModelFile.read(location)
    if into is None:
        return PackedModel.build(file, backend, target, dtype)
    if _state_of(into):
        raise DiscretaError("`into` is packed already; pass a module that is newly built")
    try:
        file.check(into)
        if extra := low_bit_layers(into).keys() - file.blueprint.low_bit(into).keys():
            raise DiscretaError(f"{min(extra)} is low-bit in the module, and not in the file")
    except DiscretaError as error:
        raise DiscretaError(f"{location} does not fit this module: {error}") from error
    state = PackedState(file, into, is_foreign=True)
    state.fill(into, backend, target, dtype)
    vars(into).update(_packed_state=state, _apply=partial(state.move, into))
    into.register_forward_pre_hook(state.cast, with_kwargs=True)
    return into.eval()
