"""Models that run from their packed file, and never exist dense unless their backend is."""

from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.low_rank import CALL
from discreta.aquarius.lowbit.casting import callers_type, cast
from discreta.aquarius.lowbit.packed_state import PackedState
from discreta.aquarius.networks import fused_transformers, fused_unet  # noqa: F401  for `native`
from discreta.aquarius.networks.families import OWN
from discreta.aquarius.storage import packed_model
from discreta.aquarius.storage.any_model import as_model_file, check_fit, load_packed
from discreta.aquarius.storage.families import family_named
from discreta.aquarius.storage.lora import TakesLora
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile
from discreta.aquarius.storage.publishing import Publishes
from discreta.console import note
from discreta.errors import DiscretaError
from discreta.files import PathLike
from discreta.training.supplied import independent_copy


class PackedModel(Publishes, TakesLora, nn.Module):
    """What a packed model adds to its own class, of which it remains an instance."""

    _packed_state: PackedState

    @staticmethod
    def build(
        file: ModelFile,
        backend: str,
        device: torch.device,
        dtype: torch.dtype | None,
        network: nn.Module | None = None,
    ) -> Any:
        """Return the file's model, or a packed copy of `network`, which is left as it is."""
        family = file.blueprint.family
        if network is None:
            model = file.blueprint.shell(family.model_class and _packed_class(family.model_class))
        else:
            check_fit(file, network, "the packed model")
            model = independent_copy("network", network)
            stock: type = type(network)
            model.__class__ = _packed_class(stock)
        model._packed_state = PackedState(file, model, family.is_foreign, note)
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
        device = packed_model.asked_device(**options)
        return load_packed(path, device=device, dtype=dtype or torch_dtype)

    def _write_files(self, folder: Path) -> list[Path]:
        as_model_file(self).write(folder / FILE_NAME)
        return [folder / FILE_NAME]

    @property
    def file(self) -> ModelFile:
        return self._packed_state.file  # type: ignore[return-value]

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
            "than 8-bit ones already; move the whole model, with .to or enable_model_cpu_offload"
        )

    enable_group_offload = enable_layerwise_casting

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook" and type(value).__name__ == "AlignDevicesHook":
            self.enable_group_offload()  # so begins a pipeline's `enable_sequential_cpu_offload`
        super().__setattr__(name, value)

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
            with torch.no_grad(), self._packed_state.running():
                output = stock.forward(self, *args, **kwargs)
        finally:
            CALL.scale = outer
        # A scheduler passes the type on to the pipeline's other models.
        return output if asked in (None, self._packed_state.dtype) else cast(output, asked)

    members = {"forward": forward, "__init__": stock.__init__, "__module__": packed_model.__name__}
    return type(f"Packed{stock.__name__}", (PackedModel, stock), members)


def class_named(name: str) -> type:
    """Return the packed form of the model class of this name."""
    own = {family.model_class.__name__: family for family in OWN if family.model_class}
    return _packed_class((own.get(name) or family_named(name, {})).model_class)
