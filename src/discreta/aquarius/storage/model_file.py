"""A packed file that can name a model of diffusers, and where such a file lies."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from discreta.aquarius.lowbit.backends.base import PackedLayer
from discreta.aquarius.lowbit.blueprint import ANY_MODULE, Blueprint, Family
from discreta.aquarius.lowbit.packed_file import PackedFile, stored_tensors
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing, head

FILE_NAME = "unet.safetensors"
INDEX = "model_index.json"
DENOISERS = ("unet", "transformer")


class ModelFile(PackedFile):
    """`families` imports diffusers, and so is imported only for a model that is built on it."""

    @classmethod
    def from_unet(cls, unet: nn.Module) -> Self:
        """Pack a UNet, or any other module, that holds latent weights."""
        if any(isinstance(module, PackedLayer) for module in unet.modules()):
            raise DiscretaError("a part of this module is packed already; save that part alone")
        blueprint = replace(blueprint_of(unet), quantizer=None)  # each layer has its own
        return cls.from_weights(blueprint, stored_tensors(unet), unet)

    @staticmethod
    def family_of(header: Mapping[str, Any]) -> Family:
        if header.get("class", "") is None:
            return ANY_MODULE
        from discreta.aquarius.storage import families

        return families.family_named(header.get("class"), header["unet"])

    def compacted(self, roles: frozenset[str] = frozenset()) -> Self:
        from discreta.aquarius.networks.unet import UNET  # any module may have a UNet inside

        return super().compacted(roles or UNET.compactable)


def blueprint_of(model: nn.Module) -> Blueprint:
    """Return the blueprint of a module that holds latent weights, with its class if possible."""
    if not any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__):
        return Blueprint.of(model)
    from discreta.aquarius.storage import families

    return families.with_class(Blueprint.of(model), model)


def find_model_file(path: PathLike, fetched: Path | None = None) -> Path:
    """Return the packed file at `path`, or in `fetched`, which is its copy from the hub."""
    root = fetched or existing(path)
    for candidate in (root, root / FILE_NAME, root / "model" / FILE_NAME):
        if candidate.is_file():
            return candidate
    refuse_diffusers_folder(root, path)
    raise DiscretaError(
        f"{path}: no model/{FILE_NAME} here. If its training is not finished, "
        "`discreta aquarius pack` makes a model from the newest checkpoint"
    )


def packed_denoiser(root: Path) -> Path | None:
    """Return the packed file of the pipeline of diffusers that is, or is the model of, `root`."""
    places = (folder / part / FILE_NAME for folder in (root, root / "model") for part in DENOISERS)
    return next((p for p in places if p.is_file() and (p.parents[1] / INDEX).is_file()), None)


def refuse_diffusers_folder(folder: Path, shown: PathLike) -> None:
    if packed_denoiser(folder):
        raise DiscretaError(
            f"{shown}: a pipeline of diffusers with a packed denoiser, which opens only in sample, "
            "serve, load_packed and DiffusionPipeline.from_pretrained"
        )
    if (folder / INDEX).is_file() or b"_class_name" in head(folder / "config.json"):
        raise DiscretaError(
            f"{shown}: a model of diffusers, and no packed one; to make one of it, use: "
            f"discreta aquarius convert {shlex.quote(str(shown))} --out DIR, or import in place "
            "of convert if it is ternary or binary already"
        )
