"""How `DiffusionPipeline.from_pretrained` opens a saved model.

diffusers builds a pipeline of another library only from code in its folder. That code, which
`storage/diffusers_index.py` writes, imports these two classes, so this module cannot move.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin

from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.storage.diffusers_index import whole_folder
from discreta.aquarius.storage.packed_model import asked_device


@dataclass(frozen=True)
class _Found:
    folder: Path
    dtype: torch.dtype | None
    device: str


class Loader(ModelMixin):
    """The index's one component. Only a component is told the folder, the type and the device."""

    @classmethod
    def from_pretrained(
        cls,
        path: str,
        torch_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> _Found:
        device = asked_device(**options)
        return _Found(whole_folder(Path(path).parent), dtype or torch_dtype, device)


class SavedPipeline(DiffusionPipeline):
    """Calling it gives an `AquariusPipeline`."""

    def __new__(cls, loader: _Found, **options: Any) -> Any:
        where: dict[str, Any] = {"dtype": loader.dtype, "device": loader.device}
        return AquariusPipeline.from_pretrained(loader.folder, **where | options)

    def __init__(
        self,
        loader: Any,
        backend: str = "auto",
        device: Any = "cpu",
        text_encoder: str | None = None,
        vae: str | None = None,
        scheduler: Any = None,
        network: Any = None,
    ) -> None:
        """It never runs. diffusers reads from it which arguments to pass on."""
